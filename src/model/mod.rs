//! Values and decisions. Nothing here does I/O or reads a clock: time is passed in.

pub mod admission;
pub mod array;
pub mod autostop;
pub mod bar;
pub mod caller;
pub mod calls;
pub mod controller;
pub mod edit;
pub mod enforcement;
pub mod environment;
pub mod error;
pub mod explain;
pub mod fingerprint;
pub mod gpu_choice;
pub mod gpu_names;
pub mod ids;
pub mod info;
pub mod input;
pub mod job;
pub mod lanes;
pub mod lasting_env;
pub mod launch;
pub mod lease;
pub mod ledger;
pub mod limits;
pub mod operation;
pub mod oversight;
mod plain_words;
pub mod plan;
mod privacy;
pub mod queue;
pub mod range;
pub mod redirects;
pub mod request;
pub mod rerun;
pub mod resources;
pub mod rewriting;
pub mod secrets;
pub mod sequel;
pub mod shares;
pub mod shell;
pub mod site;
pub mod spec;
pub mod storage;
pub mod summary;
pub mod sweep;
pub mod table;
pub mod task;
pub mod task_spec;
pub mod text;
pub mod text_file;
pub mod ticks;
pub mod time;
pub mod units;
pub mod usage;
pub mod user;
pub mod verdict;
pub mod warning;

/// Text that does not spell the value asked for. The message says how to write one.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct ParseError {
    text: String,
    expected: std::borrow::Cow<'static, str>,
}

impl ParseError {
    pub(crate) fn new(text: &str, expected: impl Into<std::borrow::Cow<'static, str>>) -> Self {
        let text = text.chars().take(80).collect();
        Self { text, expected: expected.into() }
    }
}

/// Declares an enum whose variants each have one spelling, shared by flags, JSON and logs.
macro_rules! named_enum {
    (
        $(#[$meta:meta])* $name:ident, $expected:literal {
            $($(#[$variant_meta:meta])* $variant:ident = $text:literal,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $text)] $variant,)+
        }

        impl $name {
            /// Every variant, in order of declaration.
            #[allow(dead_code, reason = "not every such enum is ever listed")]
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            /// The spelling used in flags, JSON and logs.
            pub const fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::model::ParseError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text {
                    $($text => Ok(Self::$variant),)+
                    _ => Err($crate::model::ParseError::new(
                        text,
                        concat!($expected, "; use one of:" $(, " ", $text)+),
                    )),
                }
            }
        }
    };
}
pub(crate) use named_enum;

/// Implements serde through `Display` and `FromStr`.
macro_rules! serde_as_text {
    ($name:ty) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let text = <String as serde::Deserialize>::deserialize(input)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

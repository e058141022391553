//! Between the model and the generated types, for single values. Whatever comes in is checked on the way.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use super::proto;
use crate::agent::info::Containment;
use crate::model::array::ArraySpec;
use crate::model::autostop::{HookEvent, WaitFor};
use crate::model::caller::LimitName;
use crate::model::calls::Filter;
use crate::model::enforcement::Enforcement;
use crate::model::environment::Environment;
use crate::model::error::{Error, Result};
use crate::model::ids::{JobId, RequestId};
use crate::model::job::{JobKind, JobState};
use crate::model::lanes::Lane;
use crate::model::oversight::ChangeKind;
use crate::model::request::RequestState;
use crate::model::resources::GpuRequest;
use crate::model::storage::StorageMode;
use crate::model::task_spec::{KillMode, Leftovers};
use crate::model::text::OsText;
use crate::model::time::{Timestamp, micros};
use crate::model::units::Amount;
use crate::model::warning::Warning;
use crate::serve::model::{Balancing, ReplicaState, ServiceKind, ServiceState, UpdateMode};

/// A value that travels as a `P`.
pub trait Wire<P>: Sized {
    fn encode(self) -> P;
    fn decode(wire: P) -> Result<Self>;
}

impl<P, T: Wire<P>> Wire<Option<P>> for Option<T> {
    fn encode(self) -> Option<P> {
        self.map(T::encode)
    }

    fn decode(wire: Option<P>) -> Result<Self> {
        wire.map(T::decode).transpose()
    }
}

impl<P, T: Wire<P>> Wire<Vec<P>> for Vec<T> {
    fn encode(self) -> Vec<P> {
        self.into_iter().map(T::encode).collect()
    }

    fn decode(wire: Vec<P>) -> Result<Self> {
        wire.into_iter().map(T::decode).collect()
    }
}

impl<P, K: Wire<String> + Ord, T: Wire<P>> Wire<HashMap<String, P>> for BTreeMap<K, T> {
    fn encode(self) -> HashMap<String, P> {
        self.into_iter().map(|(key, value)| (key.encode(), value.encode())).collect()
    }

    fn decode(wire: HashMap<String, P>) -> Result<Self> {
        wire.into_iter().map(|(key, value)| Ok((K::decode(key)?, T::decode(value)?))).collect()
    }
}

/// Each line is a type, what it travels as, and the way there and back.
macro_rules! values {
    ($($type:ty as $wire:ty: $encode:expr, $decode:expr;)+) => {$(
        impl Wire<$wire> for $type {
            fn encode(self) -> $wire {
                let encode: fn(Self) -> $wire = $encode;
                encode(self)
            }

            fn decode(wire: $wire) -> Result<Self> {
                let decode: fn($wire) -> Result<Self> = $decode;
                decode(wire)
            }
        }
    )+};
    (unchanged: $($type:ty),+) => { values! { $($type as $type: |same| same, Ok;)+ } };
    (text: $($type:ty),+) => { values! { $($type as String: |value| value.to_string(), |text| Ok(text.parse()?);)+ } };
}
pub(super) use values;

values!(unchanged: bool, i32, u32, u64, f64, String);
values!(text: ArraySpec, Balancing, Containment, Enforcement, Filter, GpuRequest, HookEvent, JobKind, JobState, KillMode, Lane);
values!(text: Leftovers, LimitName, ReplicaState, RequestId, RequestState, ServiceKind, ServiceState, UpdateMode);
values!(text: ChangeKind, StorageMode, WaitFor, Warning);
values! {
    () as proto::Empty: |()| proto::Empty {}, |_| Ok(());
    usize as u64: |count| count as u64, |count| Ok(count as usize);
    usize as u32: |count| count.try_into().unwrap_or(u32::MAX), |count| Ok(count as usize);
    u16 as u32: u32::from, port;
    Amount as f64: Amount::as_f64, amount;
    Duration as u64: micros, |micros| Ok(Duration::from_micros(micros));
    Timestamp as u64: Timestamp::as_micros, |micros| Ok(Timestamp::from_micros(micros));
    JobId as u64: |id| id.0, |id| Ok(JobId(id));
    OsText as Vec<u8>: OsText::into_bytes, |bytes| Ok(OsText::from_bytes(bytes));
    Vec<(String, String)> as HashMap<String, String>: HashMap::from_iter, |map| Ok(Vec::from_iter(map));
    SocketAddr as String: |address| address.to_string(), address;
    Environment as proto::Environment: entries, environment;
}

fn port(number: u32) -> Result<u16> {
    let port = number.try_into().ok().filter(|&port| port > 0);
    port.ok_or_else(|| Error::invalid(format_args!("{number} is not a port")))
}

fn amount(number: f64) -> Result<Amount> {
    Amount::from_f64(number).ok_or_else(|| Error::invalid(format_args!("{number} is not an amount of CPUs or GPUs")))
}

fn address(text: String) -> Result<SocketAddr> {
    text.parse().map_err(|_| Error::invalid("`listen` is an address such as 0.0.0.0:8000"))
}

fn entries(variables: Environment) -> proto::Environment {
    proto::Environment { entries: variables.entries().map(|entry| entry[..entry.len() - 1].into()).collect() }
}

fn environment(proto::Environment { entries }: proto::Environment) -> Result<Environment> {
    if let Some(bad) = entries.iter().position(|entry| entry.contains(&0) || !entry.contains(&b'=')) {
        return Err(Error::invalid(format_args!("environment entry {bad} is not NAME=value, or holds a NUL byte")));
    }
    Ok(Environment::from_block(&entries.join(&0)))
}

/// Lists a message's fields once, for both directions. `field: path` is one that the model keeps elsewhere.
///
/// Decoding starts from the value after `=`, which supplies each `optional` field that is left out.
/// The two functions after `with` convert whatever is not one field to one field.
macro_rules! message {
    (
        $type:ty as $name:ident = $start:expr;
        $($field:ident $(: $($path:ident).+)?),*
        $(; optional $($optional:ident $(: $($optional_path:ident).+)?),+)?
        $(; with $encode_rest:ident, $decode_rest:ident)?
    ) => {
        #[allow(unused_mut, clippy::field_reassign_with_default, reason = "it depends on the message")]
        impl Wire<proto::$name> for $type {
            fn encode(mut self) -> proto::$name {
                $(let $encode_rest = $encode_rest(&mut self);)?
                proto::$name {
                    $($field: Wire::encode(message!(@place self $field $($($path)+)?)),)*
                    $($($optional: Some(Wire::encode(message!(@place self $optional $($($optional_path)+)?))),)+)?
                    $(..$encode_rest)?
                }
            }

            fn decode(mut wire: proto::$name) -> Result<Self> {
                let mut value: Self = $start;
                $($decode_rest(&mut wire, &mut value)?;)?
                $(message!(@place value $field $($($path)+)?) = Wire::decode(wire.$field)?;)*
                $($(if let Some(given) = wire.$optional {
                    message!(@place value $optional $($($optional_path)+)?) = Wire::decode(given)?;
                })+)?
                Ok(value)
            }
        }
    };
    (@place $value:ident $field:ident) => { $value.$field };
    (@place $value:ident $field:ident $($path:ident)+) => { $value$(.$path)+ };
}
pub(super) use message;

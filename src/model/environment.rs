//! A set of environment variables, kept as the block that `execve` takes.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, OsStr};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::text::OsText;

/// Environment variables. Clones share their bytes, and `Debug` shows only the names.
///
/// As in C, a name ends at its first `=`, and a value at its first NUL.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Environment(Arc<[u8]>);

impl Environment {
    /// From `NAME=value` entries, each ended by a NUL.
    pub(crate) fn from_block(block: &[u8]) -> Self {
        match block.last() {
            None | Some(0) => Self(block.into()),
            Some(_) => Self([block, &[0]].concat().into()),
        }
    }

    pub(crate) fn block(&self) -> &[u8] {
        &self.0
    }

    /// Each `NAME=value` entry, with the NUL that ends it.
    pub(crate) fn entries(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.0[..];
        // The memchr crate would first ask the processor what it can do, which is slow in a virtual machine.
        std::iter::from_fn(move || rest.split_off(..=CStr::from_bytes_until_nul(rest).ok()?.count_bytes()))
    }

    /// Names and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.entries().filter_map(split)
    }

    /// The value of one variable.
    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.iter().find(|(found, _)| *found == name.as_ref()).map(|(_, value)| value)
    }

    /// For many lookups, since [`get`](Self::get) reads all the variables each time.
    pub(crate) fn by_name(&self) -> HashMap<&OsStr, &OsStr> {
        let mut values = HashMap::new();
        for (name, value) in self.iter() {
            values.entry(name).or_insert(value);
        }
        values
    }

    /// These variables, less those that `other` has.
    pub(crate) fn without_those_of(&self, other: &Self) -> Self {
        let names = other.by_name();
        self.without(|name| names.contains_key(name))
    }

    /// Whether there are no variables.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a variable, or replaces its value.
    pub fn set(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) {
        *self = self.overlaid(&[(name, value)].into_iter().collect());
    }

    /// These variables, with `top` added and taking precedence.
    pub(crate) fn overlaid(&self, top: &Self) -> Self {
        if top.is_empty() {
            return self.clone();
        }
        let hidden = top.by_name();
        self.edited(|name| hidden.contains_key(name), top.block())
    }

    /// These variables, less those whose name `drop` accepts.
    pub(crate) fn without(&self, drop: impl Fn(&OsStr) -> bool) -> Self {
        self.edited(drop, &[])
    }

    fn edited(&self, drop: impl Fn(&OsStr) -> bool, added: &[u8]) -> Self {
        let mut block = Vec::with_capacity(self.0.len() + added.len());
        let kept = self.entries().filter(|entry| split(entry).is_some_and(|(name, _)| !drop(name)));
        for bytes in kept.chain([added]) {
            block.extend_from_slice(bytes);
        }
        Self(block.into())
    }

    /// Those that come before this one.
    pub(crate) fn before(&self, name: &str) -> Self {
        let is_earlier = |entry: &&[u8]| split(entry).is_none_or(|(other, _)| other != name);
        Self(self.0[..self.entries().take_while(is_earlier).map(<[u8]>::len).sum()].into())
    }

    /// The same names, with empty values.
    pub(crate) fn blanked(&self) -> Self {
        self.iter().map(|(name, _)| (name, "")).collect()
    }
}

fn split(entry: &[u8]) -> Option<(&OsStr, &OsStr)> {
    let equals = entry.iter().position(|&byte| byte == b'=')?;
    Some((OsStr::from_bytes(&entry[..equals]), OsStr::from_bytes(&entry[equals + 1..entry.len() - 1])))
}

impl<K: AsRef<OsStr>, V: AsRef<OsStr>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(variables: I) -> Self {
        fn until_nul(text: &OsStr) -> &[u8] {
            CStr::from_bytes_until_nul(text.as_bytes()).map_or(text.as_bytes(), CStr::to_bytes)
        }
        let mut block = Vec::new();
        for (name, value) in variables {
            for part in [until_nul(name.as_ref()), b"=", until_nul(value.as_ref()), b"\0"] {
                block.extend_from_slice(part);
            }
        }
        Self(block.into())
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|(name, _)| name)).finish()
    }
}

impl Serialize for Environment {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if !out.is_human_readable() {
            return out.serialize_bytes(self.block());
        }
        out.collect_map(self.iter().map(|(name, value)| (name.to_string_lossy(), OsText::from(value))))
    }
}

impl<'de> Deserialize<'de> for Environment {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        if !input.is_human_readable() {
            return OsText::deserialize(input).map(|block| Self::from_block(block.as_bytes()));
        }
        let variables = BTreeMap::<String, OsText>::deserialize(input)?;
        Ok(variables.iter().map(|(name, value)| (name, value.as_os_str())).collect())
    }
}

//! Between the model and the generated types. Whatever comes in is checked on the way.

mod job;
mod node;
mod service;
mod spec;

use std::str::FromStr;

use super::proto;
use crate::model::ParseError;
use crate::model::error::{Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::text::OsText;
use crate::model::units::Amount;

pub fn all<P: TryInto<T, Error = Error>, T>(items: Vec<P>) -> Result<Vec<T>> {
    items.into_iter().map(TryInto::try_into).collect()
}

pub fn each<T: Into<P>, P>(items: Vec<T>) -> Vec<P> {
    items.into_iter().map(Into::into).collect()
}

pub fn word_or_default<T: FromStr<Err = ParseError> + Default>(word: Option<String>) -> Result<T> {
    Ok(word.map(|word| word.parse()).transpose()?.unwrap_or_default())
}

fn amount(number: f64) -> Result<Amount> {
    Amount::from_f64(number).ok_or_else(|| Error::invalid(format_args!("{number} is not an amount of CPUs or GPUs")))
}

fn bytes(text: OsText) -> Vec<u8> {
    text.into_bytes()
}

impl From<()> for proto::Empty {
    fn from((): ()) -> Self {
        Self {}
    }
}

impl From<JobRef> for proto::JobRef {
    fn from(job: JobRef) -> Self {
        Self { id: job.id.0, member: job.member }
    }
}

impl From<proto::JobRef> for JobRef {
    fn from(job: proto::JobRef) -> Self {
        Self { id: JobId(job.id), member: job.member }
    }
}

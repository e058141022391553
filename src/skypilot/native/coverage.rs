//! Whether the installed SkyPilot generates programs that are recognised.

use crate::model::error::{Doing, Result};
use crate::skypilot::model::program;
use crate::skypilot::node::Node;

const SAMPLES: &str = include_str!("samples.py");

pub struct Coverage {
    pub release: String,
    pub shapes: Vec<String>,
    pub is_covered: bool,
}

/// This imports SkyPilot, which takes seconds.
pub fn of(node: &Node) -> Result<Coverage> {
    let action = "have SkyPilot generate a job's program";
    let (release, samples): (String, Vec<String>) = node.ask_python(SAMPLES).doing(action)?;
    let shape = |sample: &String| program::read(sample, 1).map(|(shape, _)| shape).doing(action);
    let is_covered = samples.iter().all(|sample| program::recognise(sample, 1).is_ok());
    Ok(Coverage { release, shapes: samples.iter().map(shape).collect::<Result<_>>()?, is_covered })
}

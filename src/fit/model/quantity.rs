//! Kubernetes' spellings of amounts, and SkyPilot's of a pod's size.

use crate::model::ParseError;
use crate::model::resources::Resources;
use crate::model::units::parse_size;

/// `250m`, `16Gi`, `129e6` and so on, as a plain number.
pub fn parse_quantity(text: &str) -> Option<f64> {
    let digits = text.trim_start_matches('+');
    let (number, suffix) =
        digits.split_at(digits.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(digits.len()));
    let power =
        |letters: &str, letter: &str| letters.find(letter).filter(|_| letter.len() == 1).map(|at| at as i32 + 1);
    let number: f64 = number.parse().ok()?;
    let value = match (suffix, suffix.strip_suffix('i')) {
        ("", _) => number,
        (_, Some(binary)) => number * 1024f64.powi(power("KMGTPE", binary)?),
        ("m" | "u" | "n", _) => number / 1000f64.powi(power("mun", suffix)?),
        _ if suffix.len() == 1 => number * 1000f64.powi(power("kMGTPE", suffix)?),
        // `1E` is a suffix, and `1E3` an exponent.
        _ => number * 10f64.powi(suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    value.is_finite().then_some(value)
}

/// `4CPU--16GB`, or `4CPU--16GB--V100:1`.
pub fn parse_shape(text: &str) -> Result<Resources, ParseError> {
    let parse = || {
        let (cpus, rest) = text.split_once("CPU--")?;
        let (memory, gpus) = rest.split_once("--").map_or((rest, None), |(memory, gpus)| (memory, Some(gpus)));
        let gpus = gpus.map(str::parse).transpose().ok()?;
        Some(Resources { cpus: cpus.parse().ok()?, memory: parse_size(memory).ok()?, gpus })
    };
    parse().ok_or_else(|| ParseError::new(text, "a task file that exists, or a shape such as 4CPU--16GB--V100:1"))
}

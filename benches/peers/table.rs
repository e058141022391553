//! Taking samples, and printing their medians as Markdown.

use std::time::Instant;

use crate::Result;

pub fn milliseconds(work: impl FnOnce() -> Result) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1000.0)
}

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// Samples of one quantity, by row. The first row is the floor that the others are divided by.
pub struct Table {
    title: String,
    rows: Vec<(String, Vec<f64>)>,
}

impl Table {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), rows: Vec::new() }
    }

    pub fn record(&mut self, row: &str, sample: f64) {
        match self.rows.iter_mut().find(|(name, _)| name == row) {
            Some((_, samples)) => samples.push(sample),
            None => self.rows.push((row.into(), vec![sample])),
        }
    }

    pub fn time(&mut self, row: &str, work: impl FnOnce() -> Result) -> Result {
        milliseconds(work).map(|taken| self.record(row, taken))
    }

    pub fn print(&self) {
        let Some((floor_name, floor)) = self.rows.first() else { return };
        let floor = median(floor);
        println!("\n| {} | Median | Range | Samples | x {floor_name} |\n|---|--:|--:|--:|--:|", self.title);
        for (name, samples) in &self.rows {
            let middle = median(samples);
            let [least, most] = [f64::min, f64::max].map(|pick| samples.iter().copied().fold(middle, pick));
            let ratio = if floor > 0.0 { format!("{:.2}", middle / floor) } else { "-".into() };
            println!("| {name} | {middle:.3} | {least:.3} to {most:.3} | {} | {ratio} |", samples.len());
        }
    }
}

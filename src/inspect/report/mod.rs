//! `trainit report`: draws a run's record as one HTML page, with no script and nothing to fetch.

mod html;
mod page;
mod plot;
mod run_data;
mod timeline;

use std::path::{Path, PathBuf};

use self::run_data::RunData;
use crate::base::error::{Context, Result};

/// Returns what to print: the page, or where it was written.
pub fn run(record: &Path, output: Option<PathBuf>) -> Result<String> {
    let page = page::draw(&RunData::read(record)?);
    let path = output.unwrap_or_else(|| record.join("report.html"));
    if path == Path::new("-") {
        return Ok(page);
    }
    std::fs::write(&path, page)
        .or_infrastructure(format_args!("cannot write {}", path.display()))
        .map_err(|error| error.hint("name another file with --output"))?;
    Ok(format!("{}\n", path.display()))
}

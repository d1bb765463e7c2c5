//! How safe the job's work was when the record ends, and each save that became safe.

use bytesize::ByteSize;

use super::html::{Text, duration};
use super::run_data::RunData;
use crate::record::{self, Checkpoints, Save};

/// For the top of the page.
pub fn headline(data: &RunData) -> Option<String> {
    let checkpoints = record::latest_checkpoints(&data.nodes)?;
    let Some(safe) = &checkpoints.safe else { return Some("none".into()) };
    let age = checkpoints.age_at_end.unwrap_or_else(|| safe.age_at(data.end));
    Some(format!("{}, {} old at the end", safe.label(), duration(age)))
}

pub fn draw(data: &RunData) -> String {
    let Some(Checkpoints { safe, trouble, earlier, .. }) = record::latest_checkpoints(&data.nodes)
    else {
        return String::new();
    };
    let trouble = trouble.iter().map(|why| format!(r#"<p class="cause">{}</p>"#, Text(why)));
    let mut html: String = trouble.collect();
    let rows: String = safe.iter().chain(earlier.iter().rev()).map(|it| row(it, data)).collect();
    if !rows.is_empty() {
        html += &format!(
            "<table><tr><th>Save<th>Whole at<th>Safe after<th>Size<th>Uploaded{rows}</table>"
        );
    }
    html
}

fn row(save: &Save, data: &RunData) -> String {
    let (label, size) = (Text(save.label()), ByteSize(save.bytes));
    let Some(committed) = save.committed else {
        return format!("<tr><td>{label}<td>before this run<td>-<td>{size}<td>-");
    };
    let (whole, safe) = (duration(save.saved - data.start), duration(committed - save.saved));
    format!("<tr><td>{label}<td>{whole}<td>{safe}<td>{size}<td>{}", ByteSize(save.sent_bytes))
}

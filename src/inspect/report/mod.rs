//! `trainit report`: draws a run's record as one HTML page, with no script and nothing to fetch.

mod checkpoints;
mod html;
mod plot;
mod run_data;
mod timeline;

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use self::html::{Text, duration};
use self::run_data::{Plots, RunData, name_of};
use crate::base::error::{Context, Result};
use crate::base::outcome::Failure;

const STYLE: &str = include_str!("style.css");
/// Even text that was not escaped could then neither run nor load anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// The last second of the year 9999, beyond which a time cannot be written.
const LATEST_TIME: f64 = 253_402_300_799.0;

/// Returns what to print: the page, or where it was written.
pub fn run(record: &Path, output: Option<PathBuf>) -> Result<String> {
    let page = draw(&RunData::read(record)?);
    let path = output.unwrap_or_else(|| record.join("report.html"));
    if path == Path::new("-") {
        return Ok(page);
    }
    std::fs::write(&path, page)
        .or_infrastructure(format_args!("cannot write {}", path.display()))
        .map_err(|error| error.hint("name another file with --output"))?;
    Ok(format!("{}\n", path.display()))
}

fn draw(data: &RunData) -> String {
    let (class, verdict) = verdict(data);
    let job = Text(data.run.as_ref().map_or("trainit run", |run| &run.job));
    let started = UNIX_EPOCH + Duration::from_secs(data.start.clamp(0.0, LATEST_TIME) as u64);
    let mut facts = vec![
        ("Started", humantime::format_rfc3339_seconds(started).to_string()),
        ("Took", duration(data.end - data.start)),
        ("Nodes recorded", data.nodes.len().to_string()),
        ("Attempts", data.nodes.iter().map(|node| node.launches).max().unwrap_or(0).to_string()),
    ];
    if let dropped @ 1.. =
        data.nodes.iter().map(|node| node.dropped_readings).fold(0, u64::saturating_add)
    {
        facts.push(("Metric values dropped", dropped.to_string()));
    }
    facts.extend(checkpoints::headline(data).map(|safe| ("Last safe save", safe)));
    if let Some(run) = &data.run {
        facts.push(("Run", run.id.clone()));
        facts.extend(run.labels.iter().map(|(name, value)| (name.as_str(), value.clone())));
    }
    let facts: String = facts
        .iter()
        .map(|(name, value)| format!("<div><dt>{}</dt><dd>{}</dd></div>", Text(name), Text(value)))
        .collect();
    let sections = [
        ("Root cause", data.failure().map(cause).unwrap_or_default()),
        ("Timeline", timeline::draw(data)),
        ("Changes of members", changes(data)),
        ("Checkpoints", checkpoints::draw(data)),
        ("Metrics", plots(&data.metrics, data)),
        ("Resources", plots(&data.resources, data)),
        ("Processes", processes(data)),
        ("The end of each log", data.logs.iter().map(log).collect()),
    ];
    let sections: String = (sections.iter().filter(|(_, body)| !body.is_empty()))
        .map(|(title, body)| format!("<section><h2>{title}</h2>\n{body}</section>\n"))
        .collect();
    format!(
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<title>{job}: {verdict}</title><style>{STYLE}</style>
<h1>{job} <span class="verdict {class}">{verdict}</span></h1><dl>{facts}</dl>
{sections}</html>
"#
    )
}

/// The style's class and the text of the page's headline.
fn verdict(data: &RunData) -> (&'static str, String) {
    let of_nodes = || data.deciding_nodes().map(|node| node.exit_code);
    let is_unfinished = data.run.is_none() && of_nodes().any(|code| code.is_none());
    let code = data.run.as_ref().map(|run| run.exit_code).or(of_nodes().flatten().max());
    match (code, data.failure()) {
        (Some(0), None) if !is_unfinished => ("good", "succeeded".into()),
        (Some(0), None) | (None, _) => ("unclear", "still running, or killed".into()),
        (Some(code), Some(failure)) if failure.is_stop() => {
            ("unclear", format!("stopped, exit code {code}"))
        }
        (Some(code), _) => ("bad", format!("failed, exit code {code}")),
    }
}

fn cause(failure: &Failure) -> String {
    let mut html = format!(r#"<div class="cause"><p><b>{}</b></p>"#, Text(&failure.summary));
    if !failure.stderr_tail.is_empty() {
        html += &format!("<pre>{}</pre>", Text(failure.stderr_tail.join("\n")));
    }
    html.extend(failure.hint.iter().map(|hint| format!("<p>Hint: {}</p>", Text(hint))));
    html + "</div>"
}

/// As the node saw them that has heard of most.
fn changes(data: &RunData) -> String {
    let known = data.nodes.iter().filter_map(|node| Some(&node.membership.as_ref()?.changes));
    let Some(changes) = known.max_by_key(|changes| changes.len()) else { return String::new() };
    let rows = String::from_iter(changes.iter().map(|change| {
        let (time, summary) = (duration(change.time - data.start), Text(&change.summary));
        format!("<tr><td>{time}<td>{}<td>{summary}", change.nodes)
    }));
    format!("<table><tr><th>At<th>Nodes<th>What changed{rows}</table>")
}

fn plots(plots: &Plots, data: &RunData) -> String {
    let figures: String =
        plots.iter().map(|(title, lines)| plot::draw(title, lines, data.length())).collect();
    if figures.is_empty() { figures } else { format!(r#"<div class="plots">{figures}</div>"#) }
}

fn processes(data: &RunData) -> String {
    let mut rows = String::new();
    for node in &data.nodes {
        for process in &node.processes {
            let ending = process.exit.map_or("no end recorded".into(), |exit| exit.to_string());
            let command =
                shlex::try_join(process.argv.iter().map(String::as_str)).unwrap_or_default();
            let (name, node, attempt) = (Text(&process.name), name_of(node), process.attempt);
            rows += &format!("<tr><td>{name}<td>{node}<td>{attempt}<td>{ending}");
            rows += &format!("<td><code>{}</code>", Text(command));
        }
    }
    if rows.is_empty() {
        return rows;
    }
    format!("<table><tr><th>Rank or name<th>Node<th>Attempt<th>Ending<th>Command{rows}</table>")
}

fn log((title, text): &(String, String)) -> String {
    format!("<details><summary>{}</summary><pre>{}</pre></details>\n", Text(title), Text(text))
}

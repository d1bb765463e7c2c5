//! The page, from top to bottom.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use super::html::{Text, duration};
use super::plot::{self, Series};
use super::{Story, name_of, timeline};
use crate::base::outcome::Failure;

const STYLE: &str = include_str!("style.css");
/// Even if some text escaped its escaping, it could neither run nor load anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// The last second of the year 9999, beyond which a time cannot be written.
const LATEST_TIME: f64 = 253_402_300_799.0;

pub fn draw(story: &Story) -> String {
    let (class, verdict) = story.verdict();
    let job = Text(story.run.as_ref().map_or("trainit run", |run| &run.job));
    let started = UNIX_EPOCH + Duration::from_secs(story.start.clamp(0.0, LATEST_TIME) as u64);
    let mut facts = vec![
        ("Started", humantime::format_rfc3339_seconds(started).to_string()),
        ("Took", duration(story.end - story.start)),
        ("Nodes recorded", story.nodes.len().to_string()),
        ("Attempts", story.nodes.iter().map(|node| node.launches).max().unwrap_or(0).to_string()),
    ];
    if let dropped @ 1.. =
        story.nodes.iter().map(|node| node.dropped_readings).fold(0, u64::saturating_add)
    {
        facts.push(("Metric values dropped", dropped.to_string()));
    }
    if let Some(run) = &story.run {
        facts.push(("Run", run.id.clone()));
        facts.extend(run.labels.iter().map(|(name, value)| (name.as_str(), value.clone())));
    }
    let facts: String = facts
        .iter()
        .map(|(name, value)| format!("<div><dt>{}</dt><dd>{}</dd></div>", Text(name), Text(value)))
        .collect();
    let sections = [
        ("Root cause", story.failure().map(cause).unwrap_or_default()),
        ("Timeline", timeline::draw(story)),
        ("Metrics", plots(&story.metrics, story)),
        ("Resources", plots(&story.resources, story)),
        ("Processes", processes(story)),
        ("The end of each log", story.logs.iter().map(log).collect()),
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

impl Story {
    /// Never zero, as everything is drawn as a share of it.
    pub(super) fn length(&self) -> f64 {
        (self.end - self.start).max(0.001)
    }

    fn failure(&self) -> Option<&Failure> {
        let of_nodes = self.nodes.iter().map(|node| &node.failure);
        self.run.iter().map(|run| &run.failure).chain(of_nodes).flatten().next()
    }

    fn verdict(&self) -> (&'static str, String) {
        const UNFINISHED: &str = "still running, or killed";
        let code = self.run.as_ref().map(|run| run.exit_code).or(self
            .nodes
            .iter()
            .filter_map(|node| node.exit_code)
            .max());
        match (code, self.failure()) {
            (Some(0), None)
                if self.run.is_none() && self.nodes.iter().any(|node| node.exit_code.is_none()) =>
            {
                ("unclear", UNFINISHED.into())
            }
            (Some(0), None) => ("good", "succeeded".into()),
            (Some(code), Some(failure)) if failure.is_stop() => {
                ("unclear", format!("stopped, exit code {code}"))
            }
            (Some(code), _) => ("bad", format!("failed, exit code {code}")),
            (None, _) => ("unclear", UNFINISHED.into()),
        }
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

fn plots(plots: &BTreeMap<String, BTreeMap<String, Series>>, story: &Story) -> String {
    let figures: String =
        plots.iter().map(|(title, lines)| plot::draw(title, lines, story.length())).collect();
    if figures.is_empty() { figures } else { format!(r#"<div class="plots">{figures}</div>"#) }
}

fn processes(story: &Story) -> String {
    let mut rows = String::new();
    for node in &story.nodes {
        for process in &node.processes {
            let ending = process.exit.map_or("no end recorded".into(), |exit| exit.to_string());
            let command =
                shlex::try_join(process.argv.iter().map(String::as_str)).unwrap_or_default();
            rows += &format!(
                "<tr><td>{}<td>{}<td>{}<td>{ending}<td><code>{}</code>",
                Text(&process.name),
                name_of(node),
                process.attempt,
                Text(command)
            );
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

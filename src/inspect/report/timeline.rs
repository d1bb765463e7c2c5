//! A bar for each node, which shows whom the others waited for.

use super::html::{Text, duration, time_ticks};
use super::run_data::{RunData, name_of};
use crate::node::Phase;
use crate::record::{Node, Time};

/// A shorter lead than this is no reason to look at a node.
const STRAGGLER_LEAD: f64 = 0.5;

pub fn draw(data: &RunData) -> String {
    let percent = |seconds: f64| (seconds / data.length() * 100.0).clamp(0.0, 100.0);
    let straggler = straggler(&data.nodes);
    let mut html = String::new();
    if let Some((node, lead)) = straggler {
        let (name, host, lead) = (name_of(node), Text(&node.host), duration(lead));
        html += &format!(
            "<p>The job waited for <b>{name}</b> on {host}, which was ready {lead} after every other node.</p>"
        );
    }
    html += r#"<div class="timeline">"#;
    for node in &data.nodes {
        let is_late = straggler.is_some_and(|(late, _)| std::ptr::eq(late, node));
        let late = if is_late { " <em>straggler</em>" } else { "" };
        let lost = if node.ended.is_none() { " <em>no end recorded</em>" } else { "" };
        let (name, host) = (name_of(node), Text(&node.host));
        html += &format!(r#"<div>{name} <small>{host}</small>{late}{lost}</div><div class="bar">"#);
        for phase in &node.phases {
            let length = phase.ended.unwrap_or(data.end) - phase.started;
            let colour = colour(&phase.name);
            let (left, width) = (percent(phase.started - data.start), percent(length));
            let title = format!("{} {}", Text(&phase.name), duration(length));
            let shown = if width > 14.0 { title.as_str() } else { "" };
            html += &format!(
                r#"<span class="p{colour}" style="left:{left:.2}%;width:{width:.2}%" title="{title}">{shown}</span>"#
            );
        }
        html += "</div>";
    }
    html += r#"<div></div><div class="axis">"#;
    for (time, text) in time_ticks(data.length(), 8.0) {
        html += &format!(r#"<span style="left:{:.2}%">{text}</span>"#, percent(time));
    }
    html += r#"</div></div><div class="legend">"#;
    for name in Phase::ALL.map(Phase::name) {
        html += &format!(r#"<span><i class="p{}"></i>{name}</span>"#, colour(name));
    }
    html + "</div>"
}

/// Its number in the style sheet. A phase of a later release gets none of them.
fn colour(phase: &str) -> usize {
    const BY_COLOUR: [&str; 8] = [
        "waiting for peers",
        "data",
        "set-up",
        "training",
        "stopping",
        "upload",
        "restore",
        "spare",
    ];
    BY_COLOUR.iter().take_while(|known| **known != phase).count()
}

/// The last node to be ready, and by how much. All start training at once, so the shortest wait
/// marks it, whatever the nodes' clocks say.
fn straggler(nodes: &[Node]) -> Option<(&Node, Time)> {
    let first_wait = |node: &Node| {
        let phase = node.phases.iter().find(|phase| phase.name == Phase::Waiting.name());
        phase.map_or(Some(0.0), |phase| Some(phase.ended? - phase.started))
    };
    let mut waits: Vec<_> =
        nodes.iter().filter_map(|node| Some((node, first_wait(node)?))).collect();
    waits.sort_by(|a, b| a.1.total_cmp(&b.1));
    let [(last, least), (_, next), ..] = waits[..] else { return None };
    Some((last, next - least)).filter(|&(_, lead)| lead >= STRAGGLER_LEAD && last.launches > 0)
}

//! Slurm's compressed lists: hosts such as `gpu[008-010,012]`, and counts such as `4(x2),3`.

use crate::job::platform::description::MAX_NODES;
use crate::job::settings::Address;
use crate::job::settings::value::{MAX_NPROC, Value, expected, number_in};

/// The longest name that DNS allows.
const MAX_NAME: usize = 253;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostList(pub Vec<Address>);

impl Value for HostList {
    fn parse(text: &str) -> Result<Self, String> {
        let mut names = Vec::new();
        for item in items(text) {
            names.extend(expand(item, MAX_NODES as usize - names.len())?);
        }
        names.iter().map(|name| Address::parse(name)).collect::<Result<_, _>>().map(Self)
    }
}

/// Splits at the commas that are outside brackets.
fn items(text: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let separates = move |c: char| {
        inside = c == '[' || (inside && c != ']');
        !inside && (c == ',' || c.is_whitespace())
    };
    text.split(separates).filter(|item| !item.is_empty())
}

/// At most `room` names. The last bracket varies fastest.
fn expand(item: &str, room: usize) -> Result<Vec<String>, String> {
    let (mut names, mut rest) = (vec![String::new()], item);
    while let Some((text, after)) = rest.split_once('[') {
        let (ranges, after) =
            after.split_once(']').ok_or_else(|| expected("a closing `]`", item))?;
        let ranges: Vec<_> = ranges.split(',').map(range).collect::<Result<_, _>>()?;
        // One more than fits shows that a huge range is too large, without expanding it.
        let numbers = Vec::from_iter(ranges.into_iter().flatten().take(room + 1));
        names = append(&append(&names, &[text.into()], room)?, &numbers, room)?;
        rest = after;
    }
    append(&names, &[rest.into()], room)
}

/// Each stem with each ending.
fn append(stems: &[String], endings: &[String], room: usize) -> Result<Vec<String>, String> {
    if stems.len() * endings.len() > room {
        return Err(format!("it names more than {MAX_NODES} hosts"));
    }
    if stems[0].len() + endings[0].len() > MAX_NAME {
        return Err(format!("a host name is longer than {MAX_NAME} characters"));
    }
    let endings = |stem| endings.iter().map(move |ending| format!("{stem}{ending}"));
    Ok(stems.iter().flat_map(endings).collect())
}

/// The numbers of `008-010`, each as wide as the first.
fn range(text: &str) -> Result<impl Iterator<Item = String>, String> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let number = |digits: &str| digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'));
    match (number(low), number(high), low.len()) {
        (Some(from), Some(to), width @ ..=MAX_NAME) if from <= to => {
            Ok((from..=to).map(move |number| format!("{number:0width$}")))
        }
        _ => Err(expected("a number or a rising range", text)),
    }
}

/// How many tasks each node has.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TaskCounts(pub Vec<u32>);

impl Value for TaskCounts {
    fn parse(text: &str) -> Result<Self, String> {
        let (mut counts, mut total) = (Vec::new(), 0);
        for item in text.split(',').map(str::trim) {
            let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
            let (tasks, nodes) = repeated.unwrap_or((item, "1"));
            let (tasks, nodes) =
                (number_in(tasks, 1..=MAX_NPROC)?, number_in(nodes, 1..=MAX_NODES)?);
            total += tasks * nodes;
            if total > MAX_NODES {
                return Err(format!("it counts more than {MAX_NODES} tasks"));
            }
            counts.extend(std::iter::repeat_n(tasks, nodes as usize));
        }
        Ok(Self(counts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(text: &str) -> Result<String, String> {
        let names: Vec<_> = HostList::parse(text)?.0.into_iter().map(|at| at.host).collect();
        Ok(names.join(" "))
    }

    #[test]
    fn expands_as_slurm_does() {
        for (list, names) in [
            ("n[08-10]", "n08 n09 n10"),
            ("n[99-100],login", "n99 n100 login"),
            ("r[1-2]n[1,3]-ib", "r1n1-ib r1n3-ib r2n1-ib r2n3-ib"),
            ("b,a[2,1],", "b a2 a1"),
        ] {
            assert_eq!(hosts(list).as_deref(), Ok(names));
        }
        assert_eq!(TaskCounts::parse("4(x2),3"), Ok(TaskCounts(vec![4, 4, 3])));
    }

    #[test]
    fn refuses_what_is_malformed_or_huge() {
        let huge = ["n[0-18446744073709551615]", "a[1-999]b[1-999]", "n[1-99999999999999999999]"];
        for list in huge.into_iter().chain(["n[1-2", "n[2-1]", "n[]", "n[a]", "n]1", "n[[1]]"]) {
            assert!(hosts(list).is_err(), "{list}");
        }
        for counts in ["0", "2(x)", "2(x0)", "4096(x65536)", "2,,2"] {
            assert!(TaskCounts::parse(counts).is_err(), "{counts}");
        }
    }
}

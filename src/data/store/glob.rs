//! Hadoop's patterns, matched against keys.

use regex::Regex;

use super::object::{WILDCARDS, glob_base};
use crate::base::error::Error;
use crate::data::fault::Fallible;

/// Each alternative of a group at the start costs a listing.
const MOST_PREFIXES: usize = 64;

pub struct Glob {
    /// The folder that precedes the first wildcard.
    pub base: String,
    /// Every match starts with exactly one of these.
    pub prefixes: Vec<String>,
    regex: Regex,
}

impl Glob {
    /// `None` if the path has no wildcard.
    pub fn new(path: &str) -> Fallible<Option<Self>> {
        let Some(base) = glob_base(path) else { return Ok(None) };
        let pattern = path.trim_end_matches('/');
        // A folder that matches comes with all that is in it.
        let regex = translate(pattern).and_then(|it| Regex::new(&format!("^(?:{it})(?:/|$)")).ok());
        let regex = regex.ok_or_else(|| {
            Error::data("there are no files there, and it is no valid pattern")
                .hint("check the path; close each [ and {, or put \\ before it")
        })?;
        let mut prefixes = prefixes(pattern);
        prefixes.sort_unstable();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(&*shorter));
        Ok(Some(Self { base: base.into(), prefixes, regex }))
    }

    pub fn matches(&self, key: &str) -> bool {
        self.regex.is_match(key)
    }
}

fn translate(pattern: &str) -> Option<String> {
    let literal = |c: char| regex::escape(c.encode_utf8(&mut [0; 4]));
    let (mut regex, mut groups, mut chars) = (String::new(), 0, pattern.chars().peekable());
    while let Some(c) = chars.next() {
        match c {
            '\\' => regex += &literal(chars.next()?),
            '*' => regex += "[^/]*",
            '?' => regex += "[^/]",
            '/' => regex += "/+",
            '{' => (regex, groups) = (regex + "(?:", groups + 1),
            ',' if groups > 0 => regex += "|",
            '}' if groups > 0 => (regex, groups) = (regex + ")", groups - 1),
            '[' => {
                regex +=
                    if chars.next_if(|c| matches!(c, '!' | '^')).is_some() { "[[^" } else { "[[" };
                loop {
                    match chars.next()? {
                        ']' => break,
                        '-' => regex += "-",
                        '\\' => regex += &literal(chars.next()?),
                        c => regex += &literal(c),
                    }
                }
                regex += "]&&[^/]]";
            }
            c => regex += &literal(c),
        }
    }
    (groups == 0).then_some(regex)
}

/// The literal starts of the pattern, so that `{train,val}/` does not list the whole bucket.
fn prefixes(pattern: &str) -> Vec<String> {
    let end = pattern.find(|c| WILDCARDS.contains(&c) || c == '\\').unwrap_or(pattern.len());
    let (start, rest) = pattern.split_at(end);
    let group = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
    if let Some((group, rest)) = group.filter(|(group, _)| !group.contains(['{', '[', '\\'])) {
        let mut all = Vec::new();
        for choice in group.split(',') {
            all.extend(prefixes(&format!("{start}{choice}{rest}")));
            if all.len() > MOST_PREFIXES {
                return vec![start.into()];
            }
        }
        return all;
    }
    vec![start.into()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_stay_within_one_name() {
        for (pattern, matching, others) in [
            ("d/*.csv", "d/a.csv d/.csv d/x.csv/in d//b.csv", "d/s/a.csv d/a.csv2 d/aXcsv"),
            ("d/p-?/", "d/p-é/a d/p-\n/a", "d/p-/a d/p-12/a d/p-//a"),
            ("d/[a-c][!0-4]", "d/a5 d/cx/y", "d/a4 d/d5 d/a/5"),
            ("{a/x,b{1,2}}/*", "a/x/f b2/f", "a/f b3/f"),
            (r"d/\*(+)*", "d/*(+)x", "d/a(+)x"),
        ] {
            let glob = Glob::new(pattern).unwrap().unwrap();
            for key in matching.split(' ') {
                assert!(glob.matches(key), "{pattern} {key}");
                assert_eq!(glob.prefixes.iter().filter(|it| key.starts_with(*it)).count(), 1);
            }
            assert!(!others.split(' ').any(|key| glob.matches(key)), "{pattern}");
        }
        assert!(["d/[a", "d/{a,b", "d/*\\"].iter().all(|pattern| Glob::new(pattern).is_err()));
    }

    #[test]
    fn only_what_can_match_is_listed() {
        let glob = Glob::new("d/{train,val,val2}-{a,b}*/x").unwrap().unwrap();
        assert_eq!(glob.base, "d/");
        assert_eq!(glob.prefixes[..3], ["d/train-a", "d/train-b", "d/val-a"]);
        assert_eq!(Glob::new("{v,val}*").unwrap().unwrap().prefixes, ["v"]);
    }
}

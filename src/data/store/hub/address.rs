//! What `hf://[TYPE/]OWNER/NAME[@REV][/PATH]` names.

use percent_encoding::percent_decode_str;

use crate::base::error::{Error, Result};
use crate::data::store::url::Address;

const KINDS: [&str; 4] = ["models", "datasets", "spaces", "kernels"];
const FORM: &str = "write hf://[TYPE/]OWNER/NAME[@REV][/PATH], with any token in HF_TOKEN";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HubUrl {
    /// One of `KINDS`.
    pub kind: &'static str,
    /// `OWNER/NAME`.
    pub repository: String,
    /// A branch, tag or commit, decoded.
    pub revision: String,
    /// A file, a folder or a pattern, or empty for all files.
    pub path: String,
}

impl HubUrl {
    pub fn parse(at: &Address) -> Result<Self> {
        let wrong = |why: &str| Error::settings(format!("an hf:// URL {why}")).hint(FORM);
        if at.authority == "buckets" {
            return Err(Error::settings("trainit reads the hub's repositories, not its buckets")
                .hint("copy the files with `hf buckets sync` in a setup step"));
        }
        let (kind, owner, rest) = match KINDS.into_iter().find(|kind| *kind == at.authority) {
            Some(kind) => at.path.split_once('/').map_or((kind, "", ""), |it| (kind, it.0, it.1)),
            None => (KINDS[0], &*at.authority, &*at.path),
        };
        let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        if !is_name(owner) || !is_name(name) {
            return Err(wrong("names no repository"));
        }
        let (revision, path) = rest.strip_prefix('@').map_or(("main", rest), split_revision);
        let revision = percent_decode_str(revision).decode_utf8_lossy().into_owned();
        if !stays_inside(&revision) {
            return Err(wrong("names no revision after its `@`"));
        }
        let path = path.trim_matches('/');
        if !path.is_empty() && !stays_inside(path) {
            return Err(wrong("has an empty, `.` or `..` part in its path"));
        }
        Ok(Self { kind, repository: format!("{owner}/{name}"), revision, path: path.into() })
    }
}

fn is_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    stays_inside(text) && text.chars().all(is_allowed)
}

/// Whether the text is safe both in a URL's path and below a folder.
pub fn stays_inside(path: &str) -> bool {
    !path.contains('\0') && !path.split('/').any(|part| matches!(part, "" | "." | ".."))
}

/// Only the hub's own refs, for pull requests and conversions, hold a slash that is not encoded.
fn split_revision(text: &str) -> (&str, &str) {
    let own = ["refs/pr/", "refs/convert/"].into_iter().find(|start| text.starts_with(start));
    let start = own.map_or(0, str::len);
    text.split_at(text[start..].find('/').map_or(text.len(), |slash| start + slash))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<String> {
        let HubUrl { kind, repository, revision, path } =
            HubUrl::parse(&Address::of(url).unwrap())?;
        Ok(format!("{kind} {repository} {revision} {path}"))
    }

    #[test]
    fn a_url_is_split_as_the_hubs_client_splits_it() {
        for (url, parts) in [
            ("hf://o/n", "models o/n main "),
            ("hf://models/o/n.1/", "models o/n.1 main "),
            ("hf://o/n/a@1/b%20?", "models o/n main a@1/b%20?"),
            ("hf://datasets/o/n@v1/d/*.csv", "datasets o/n v1 d/*.csv"),
            ("hf://spaces/o/n@feature%2Fx/d/", "spaces o/n feature/x d"),
            ("hf://o/n@refs/pr/12", "models o/n refs/pr/12 "),
            ("hf://datasets/o/n@refs/convert/parquet/en", "datasets o/n refs/convert/parquet en"),
        ] {
            assert_eq!(parse(url).unwrap(), parts);
        }
    }

    #[test]
    fn what_names_nothing_is_refused_and_not_quoted() {
        let ends =
            "gpt2 gpt2@main datasets/squad me:Zq@o/n o/n@ o/n@..%2Fx o/.. o/n/a/../b buckets/o/n";
        for end in ends.split(' ').chain([""]) {
            assert!(!parse(&format!("hf://{end}")).unwrap_err().to_string().contains("Zq"));
        }
    }
}

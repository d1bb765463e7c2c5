//! What a source or an output URL names.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use url::Url;

use super::request::GIT_PREFIX;
use super::store;
use super::store::url::{Address, ENCODE_PASSWORD, StoreUrl, read_only, split_scheme};
use crate::base::error::{Error, Result};
use crate::base::secret::{HIDDEN, has_unencoded_password, public_url, redact_url};

#[derive(Debug)]
pub enum Location {
    Local(PathBuf),
    Remote(Box<dyn StoreUrl>),
    Git { url: String, reference: Option<String> },
}

impl Location {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.is_empty() {
            return Err(Error::settings("a source is empty").hint("give a path or a URL"));
        }
        if let Some(url) = text.strip_prefix(GIT_PREFIX) {
            // git would quote, and store, the part of a password that it takes for a path.
            return git(url).filter(|_| !has_unencoded_password(text)).ok_or_else(|| {
                Error::settings(format!("`{}` names no repository", redact_url(text)))
                    .hint(format!("write git+https://host/repo.git@ref; {ENCODE_PASSWORD}"))
            });
        }
        Ok(match Address::of(text) {
            None => Self::Local(text.into()),
            Some(at) if at.scheme == "file" => {
                let rest = &text["file://".len()..];
                let path = rest.strip_prefix("localhost/").map_or(rest.into(), |p| format!("/{p}"));
                Self::Local(percent_decode_str(&path).decode_utf8_lossy().as_ref().into())
            }
            Some(at) => Self::Remote(store::parse(at, text)?),
        })
    }

    /// Fails for a git repository, which is checked out and never written to.
    pub fn store(&self) -> Result<&dyn StoreUrl> {
        match self {
            Self::Local(path) => Ok(path),
            Self::Remote(url) => Ok(&**url),
            Self::Git { .. } => Err(read_only()),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        if let Self::Local(path) = self { Some(path) } else { None }
    }

    /// Refuses text that would be taken for a local path, but was surely meant as something else.
    pub fn refuse_mistyped(text: &str) -> Result<()> {
        let text = text.trim();
        let (start, rest) = text.split_at(text.find([':', '/']).unwrap_or(text.len()));
        let is_scheme = store::is_scheme(&start.to_ascii_lowercase());
        let remedy = match () {
            () if split_scheme(text).is_some() || text.starts_with(GIT_PREFIX) => return Ok(()),
            () if is_scheme && (rest.starts_with(':') || rest.starts_with("//")) => {
                let root = if start.eq_ignore_ascii_case("file") { "/" } else { "" };
                redact_url(&format!(
                    "write {start}://{root}{}",
                    rest.trim_start_matches(['/', ':'])
                ))
            }
            () if text.starts_with(['~', '$']) => "no shell has expanded it: write it out".into(),
            () if rest.starts_with("://") => "take away what stands before the scheme".into(),
            () if rest.starts_with(":/")
                || rest.starts_with(":~")
                || (rest.starts_with(':') && start.contains('@'))
                // `run-12:30` is a folder.
                || rest.strip_prefix(':').is_some_and(|dir| dir.starts_with(char::is_alphabetic)) =>
            {
                "trainit does not copy over ssh: mount the folder, or use a store's URL".into()
            }
            () => return Ok(()),
        };
        let message = format!("`{}` is no URL, and no likely path", redact_mistyped(text));
        Err(Error::settings(message)
            .hint(format!("{remedy}; for a local path of that name, start with ./")))
    }

    /// The same text for the same data, however it was signed or spelled.
    pub fn identity(&self) -> String {
        match self {
            Self::Local(path) => path.identity(),
            Self::Remote(url) => url.identity(),
            Self::Git { url, .. } => public_url(url),
        }
    }
}

/// Hides a password even where the `://` before it is missing.
pub fn redact_mistyped(text: &str) -> String {
    match text.rsplit_once('@') {
        Some((login, place)) if login.contains(':') && !text.contains("://") => {
            format!("{HIDDEN}@{place}")
        }
        _ => redact_url(text),
    }
}

/// The `@` that starts a ref comes after the host; one before it ends the user's name.
fn git(text: &str) -> Option<Location> {
    let path_start = match split_scheme(text) {
        Some((_, rest)) => text.len() - rest.len() + rest.find('/')?,
        None => text.find([':', '/']).unwrap_or(0),
    };
    let (url, reference) = match text[path_start..].rfind('@') {
        Some(at) => (&text[..path_start + at], Some(&text[path_start + at + 1..])),
        None => (text, None),
    };
    // git would quote it, with whatever part of a password it holds.
    if matches!(split_scheme(url), Some(("http" | "https", _))) && Url::parse(url).is_err() {
        return None;
    }
    let usable = |word: &str| !word.is_empty() && !word.starts_with('-');
    (usable(url) && reference.is_none_or(|name| usable(name) && !name.contains([':', ' '])))
        .then(|| Location::Git { url: url.into(), reference: reference.map(Into::into) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ref_is_told_from_a_user() {
        for (text, url, reference) in [
            ("git+ssh://git@host/r.git", "ssh://git@host/r.git", None),
            ("git+https://u:p@host/r@feature/x", "https://u:p@host/r", Some("feature/x")),
            ("git+git@host:org/r.git@v1", "git@host:org/r.git", Some("v1")),
            ("git+/srv/r@v1", "/srv/r", Some("v1")),
        ] {
            let Ok(Location::Git { url: found, reference: name }) = Location::parse(text) else {
                panic!("{text}");
            };
            assert_eq!((&*found, name.as_deref()), (url, reference));
        }
        assert!(Location::parse("git+https://host/r@--upload-pack=x").is_err());
    }

    #[test]
    fn a_repository_whose_password_reads_as_a_path_is_refused() {
        for text in ["git+https://me:12/Zq@h.test/r", "git+https://me:a@b/Zq@h/r.git@v1"] {
            assert!(!Location::parse(text).unwrap_err().to_string().contains("Zq"));
        }
    }

    /// Staged data is found again by these.
    #[test]
    fn identities_stay_as_they_are_stored() {
        for (text, identity) in [
            ("https://u:p@h:8443/a@b?sig=1", "https://h:8443/a@b[]"),
            ("http://h/a?id=1&b=%22x", r#"http://h/a[("id", "1"), ("b", "\"x")]"#),
            ("hdfs://me@nn:8020/a@b/", "hdfs://me@nn:8020/a@b"),
            ("afs://me:p@nn:8020/a", "afs://me:***@nn:8020/a"),
            ("abfss://box@lab.dfs.test/a?sig=1", "abfss://box@lab.dfs.test/a"),
            ("git+https://u:p@h:8443/r@feature/x", "https://***@h:8443/r"),
            ("hf://o/n", "hf://models/o/n@main/"),
            ("hf://datasets/o/n@refs/pr/1/a?.csv", "hf://datasets/o/n@refs%2Fpr%2F1/a?.csv"),
            ("git+ssh://git@h:22/r.git@v1", "ssh://git@h:22/r.git"),
        ] {
            assert_eq!(Location::parse(text).unwrap().identity(), identity);
        }
    }

    #[test]
    fn a_fresh_signature_is_the_same_source() {
        let identity = |text| Location::parse(text).unwrap().identity();
        assert_eq!(identity("http://h/a?id=1&sig=x"), identity("http://h/a?id=1&sig=y"));
        assert_ne!(identity("http://h/a?id=1"), identity("http://h/a?id=2"));
    }
}

//! What a source or an output URL names.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use url::Url;

use crate::base::error::{Error, Result};
use crate::base::secret::{HIDDEN, has_unencoded_password, public_url, redact_url};

const SCHEMES: &str =
    "s3 s3a s3n gs gcs az azure abfs abfss wasb wasbs hdfs viewfs afs http https file";
const ENCODE: &str = "percent-encode a password, such as / as %2F";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Location {
    Local(PathBuf),
    Http(Url),
    Bucket(Cloud, Address),
    /// `hdfs`, `viewfs`, or a scheme that only the `hadoop` command may know.
    Hadoop(Address),
    Git {
        url: String,
        reference: Option<String>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cloud {
    S3,
    Google,
    Azure,
}

/// A URL split as the stores' own tools split it: the path is taken literally, not decoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    pub scheme: String,
    pub authority: String,
    /// Without the slash that ends the authority.
    pub path: String,
}

impl Location {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let invalid = |why: &str| Error::settings(format!("`{}` {why}", redact_url(text)));
        if text.is_empty() {
            return Err(Error::settings("a source is empty").hint("give a path or a URL"));
        }
        if let Some(url) = text.strip_prefix("git+") {
            // git would quote, and store, the part of a password that it takes for a path.
            return git(url).filter(|_| !has_unencoded_password(text)).ok_or_else(|| {
                invalid("names no repository")
                    .hint(format!("write git+https://host/repo.git@ref; {ENCODE}"))
            });
        }
        let Some((scheme, rest)) = split_scheme(text) else {
            return Ok(Self::Local(text.into()));
        };
        let scheme = scheme.to_ascii_lowercase();
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let address =
            Address { scheme: scheme.clone(), authority: authority.into(), path: path.into() };
        let cloud = match scheme.as_str() {
            "file" => {
                let path = rest.strip_prefix("localhost/").map_or(rest.into(), |p| format!("/{p}"));
                return Ok(Self::Local(
                    percent_decode_str(&path).decode_utf8_lossy().as_ref().into(),
                ));
            }
            "http" | "https" => {
                let url = Url::parse(text).map_err(|why| {
                    let error = invalid(&format!("is no URL: {why}"));
                    if text.contains('@') { error.hint(ENCODE) } else { error }
                })?;
                return Ok(Self::Http(url));
            }
            "s3" | "s3a" | "s3n" => Cloud::S3,
            "gs" | "gcs" => Cloud::Google,
            "az" | "azure" | "abfs" | "abfss" | "wasb" | "wasbs" => Cloud::Azure,
            _ => return Ok(Self::Hadoop(address)),
        };
        let allowed = |c: char| {
            c.is_ascii_alphanumeric()
                || "-._".contains(c)
                || (cloud == Cloud::Azure && "@$".contains(c))
        };
        if authority.is_empty() || !authority.chars().all(allowed) {
            return Err(Error::settings(format!("a {scheme}:// URL names no bucket"))
                .hint(format!("write {scheme}://BUCKET/PATH, with credentials in variables")));
        }
        Ok(Self::Bucket(cloud, address))
    }

    /// Refuses text that would be taken for a local path, but was surely meant as something else.
    pub fn refuse_mistyped(text: &str) -> Result<()> {
        let text = text.trim();
        let (start, rest) = text.split_at(text.find([':', '/']).unwrap_or(text.len()));
        let is_scheme = SCHEMES.split(' ').any(|scheme| start.eq_ignore_ascii_case(scheme));
        let remedy = match () {
            () if split_scheme(text).is_some() || text.starts_with("git+") => return Ok(()),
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
            Self::Local(path) => {
                let path = std::path::absolute(path).unwrap_or_else(|_| path.clone());
                path.components().collect::<PathBuf>().to_string_lossy().into_owned()
            }
            Self::Http(url) => {
                let query = url.query_pairs().filter(|(name, _)| !is_signature(name));
                let query: Vec<_> = query.collect();
                format!("{}{}{query:?}", url.origin().ascii_serialization(), url.path())
            }
            Self::Bucket(_, at) | Self::Hadoop(at) => {
                let path = at
                    .path
                    .split_once('?')
                    .filter(|(_, query)| query.contains("sig="))
                    .map_or(&*at.path, |(path, _)| path);
                public_url(&format!("{}://{}/", at.scheme, at.authority)) + path.trim_matches('/')
            }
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

fn split_scheme(text: &str) -> Option<(&str, &str)> {
    text.split_once("://").filter(|(scheme, _)| {
        scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    })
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

fn is_signature(parameter: &str) -> bool {
    const NAMES: &str = "signature expires awsaccesskeyid googleaccessid key-pair-id policy token \
        sig se st sp sv sr spr sip si ss srt skoid sktid skt ske sks skv";
    let name = parameter.to_ascii_lowercase();
    name.starts_with("x-amz-") || name.starts_with("x-goog-") || NAMES.split(' ').any(|n| n == name)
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
            let expected = Location::Git { url: url.into(), reference: reference.map(Into::into) };
            assert_eq!(Location::parse(text), Ok(expected));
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
            ("hdfs://me@nn:8020/a@b/", "hdfs://me@nn:8020/a@b"),
            ("afs://me:p@nn:8020/a", "afs://me:***@nn:8020/a"),
            ("abfss://box@lab.dfs.test/a?sig=1", "abfss://box@lab.dfs.test/a"),
            ("git+https://u:p@h:8443/r@feature/x", "https://***@h:8443/r"),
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

//! Finds the `=` that splits `DIR=URL` or `DEST=SOURCE`, though paths such as `lr=0.1` hold one too.

use std::path::Path;

use crate::base::error::excerpt;

pub type Pair<'a> = (&'a str, &'a str);

/// Every way to split the text at an `=` that comes before any URL.
fn readings(text: &str) -> Vec<Pair<'_>> {
    let before_url = &text[..text.find("://").unwrap_or(text.len())];
    before_url.match_indices('=').map(|(at, _)| (&text[..at], &text[at + 1..])).collect()
}

/// The reading whose second part can only be a URL or a rooted path.
fn evident<'a>(readings: &[Pair<'a>]) -> Option<Pair<'a>> {
    let has_scheme = |part: &str| {
        let in_schemes = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
        let scheme = part.split_once(":/").map(|(scheme, _)| scheme);
        part.starts_with("git+") || scheme.is_some_and(|scheme| scheme.chars().all(in_schemes))
    };
    let is_rooted = |part: &str| ["/", "./", "../", "~/"].iter().any(|root| part.starts_with(root));
    readings.iter().copied().find(|(_, second)| has_scheme(second) || is_rooted(second))
}

/// `None` if there is no `=` to split it at.
pub fn dir_and_url(text: &str) -> Result<Option<Pair<'_>>, String> {
    let mut readings = readings(text);
    if let Some(pair) = evident(&readings) {
        return Ok(Some(pair));
    }
    // A part that starts with a digit is the value in `lr=0.1`, rather than a URL.
    let is_value = |part: &str| part.starts_with(|c: char| c.is_ascii_digit());
    if readings.iter().any(|(_, url)| !is_value(url)) {
        readings.retain(|(_, url)| !is_value(url));
    }
    match readings[..] {
        [] => Ok(None),
        [only] => Ok(Some(only)),
        [(dir, url), ..]
            if !dir.contains('/') && url.find('/') < url.find('=') && url.contains('/') =>
        {
            Ok(Some((dir, url)))
        }
        [(one, _), (other, _), ..] => Err(format!(
            "the folder may be {} or {}; start the URL with ./, / or a scheme",
            excerpt(one),
            excerpt(other)
        )),
    }
}

/// `None` if all of the text is the folder. A wrong guess would leave saves unguarded, so there is none.
pub fn dir_and_optional_url(text: &str) -> Result<Option<Pair<'_>>, String> {
    let readings = readings(text);
    if let Some(pair) = evident(&readings) {
        return Ok(Some(pair));
    }
    let is_plain = |(dir, url): Pair| {
        url.is_empty()
            || url.starts_with(['$', '~'])
            || !(dir.contains('/') || url.starts_with(|c: char| c.is_ascii_digit()))
    };
    match readings[..] {
        [] => Ok(None),
        _ if text.ends_with("/.") => Ok(None),
        [only] if is_plain(only) => Ok(Some(only)),
        [(dir, _), ..] => Err(format!(
            "the folder may be {} or hold the `=`; start the URL with ./, / or a scheme, or end a \
             folder that has no URL with /.",
            excerpt(dir)
        )),
    }
}

/// `None` if all of the text is the source. If it is ambiguous, the files that exist decide.
pub fn dest_and_source(text: &str) -> Result<Option<Pair<'_>>, String> {
    let readings = readings(text);
    let Some(&first) = readings.first() else { return Ok(None) };
    if let Some(pair) = evident(&readings) {
        return Ok(Some(pair));
    }
    let sources = [text].into_iter().chain(readings.iter().map(|(_, source)| *source));
    let found = Vec::from_iter(sources.filter(|source| Path::new(source).exists()));
    match found[..] {
        [source] => Ok(readings.into_iter().find(|reading| reading.1 == source)),
        [one, other, ..] => Err(format!(
            "the source may be {} or {}, as both exist; write DEST=./SOURCE",
            excerpt(one),
            excerpt(other)
        )),
        [] => Ok((!is_partition_key(first.0)).then_some(first)),
    }
}

/// Whether there are entries such as `corpus/year=2024`, given `corpus/year`.
fn is_partition_key(path: &str) -> bool {
    let (folder, key) = path.rsplit_once('/').unwrap_or((".", path));
    let mut entries = std::fs::read_dir(format!("{folder}/")).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().starts_with(&format!("{key}=")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_equals_sign_may_stand_on_either_side() {
        for (dir, url) in [
            ("out", "s3://b/lr=0.1"),
            ("out/lr=0.1", "s3://b/run"),
            ("opt=adam/lr=0.1", "az://c/p?sig=a=="),
            ("out/opt=adam", "/mnt/opt=adam"),
            ("out/lr=0.1", "store"),
            ("out/lr=0.1", "store/lr=0.1"),
            ("out", "lr=0.1"),
            ("out", "store/opt=adam"),
            ("out", "2024"),
        ] {
            assert_eq!(dir_and_url(&format!("{dir}={url}")), Ok(Some((dir, url))));
        }
        assert_eq!(dir_and_url("s3://b/lr=0.1"), Ok(None));
        assert!(dir_and_url("out/opt=adam=store").is_err_and(|why| why.contains("out/opt=adam")));
    }
}

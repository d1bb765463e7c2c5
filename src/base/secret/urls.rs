//! Hides the credentials and queries of URLs.
//!
//! People paste passwords without encoding them, so a URL parser would look in the wrong place:
//! in `http://me:123/abc@host` it finds a port and a path. What may be a password is hidden.

use std::net::Ipv4Addr;

use super::opaque::HIDDEN;
use super::withheld::redact_withheld;

/// The text with the credentials and the query of every URL in it hidden.
pub fn redact_url(text: &str) -> String {
    public_url(&redact_withheld(text))
}

/// Like `redact_url`, but leaves withheld values, so that an id made of the result never varies.
pub fn public_url(text: &str) -> String {
    let text = redact_credentials(text);
    let (mut shown, mut rest) = (String::new(), &*text);
    while let Some((before, after)) = rest.split_once("://") {
        let url = up_to(after, ends_url);
        match url.split_once('?') {
            Some((location, _)) => shown.extend([before, "://", location, "?", HIDDEN]),
            None => shown.extend([before, "://", url]),
        }
        rest = &after[url.len()..];
    }
    shown + rest
}

/// Hides the credentials of every URL in the text, and leaves the queries.
pub fn redact_credentials(text: &str) -> String {
    let (mut shown, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("://") {
        shown.extend([before, "://"]);
        rest = after;
        let url = Url::after(&text[..text.len() - after.len() - "://".len()], after);
        let Some(credentials) = url.credentials() else { continue };
        match credentials.split_once(':') {
            // Web URLs carry tokens as the user name; elsewhere a bare name is only a name.
            _ if url.scheme.trim_end_matches('s').ends_with("http") => shown += HIDDEN,
            Some((user, _)) => shown.extend([user, ":", HIDDEN]),
            None => shown += credentials,
        }
        rest = &after[credentials.len()..];
        // That `@` may have been inside a query, whose remainder has to be hidden too.
        if credentials.split_once('?').is_some_and(|(_, query)| query.contains('=')) {
            rest = &rest[up_to(rest, ends_url).len()..];
        }
    }
    shown + rest
}

/// Whether a parser would take part of this URL's password for its path.
pub fn has_unencoded_password(url: &str) -> bool {
    let url = url.split_once("://").map(|(scheme, rest)| Url::after(scheme, rest));
    url.and_then(|url| url.credentials()).is_some_and(|found| found.contains(['/', '?', '#', '\\']))
}

fn ends_url(c: char) -> bool {
    c.is_whitespace() || matches!(c, '"' | '`' | '<' | '>')
}

fn up_to(text: &str, is_end: impl Fn(char) -> bool) -> &str {
    &text[..text.find(is_end).unwrap_or(text.len())]
}

struct Url<'a> {
    scheme: String,
    /// The character before the scheme, if the URL is part of a longer text.
    opener: Option<char>,
    /// All the text after `://`.
    rest: &'a str,
}

impl<'a> Url<'a> {
    fn after(before: &str, rest: &'a str) -> Self {
        let lead = before.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '+');
        let scheme = before[lead.len()..].to_ascii_lowercase();
        Self { scheme, opener: lead.chars().next_back(), rest }
    }

    /// What stands before the `@` that starts the host.
    fn credentials(&self) -> Option<&'a str> {
        let head = up_to(self.rest, |c| ends_url(c) || matches!(c, '/' | '?'));
        let (in_head, host) = head.rsplit_once('@').map_or((None, head), |(it, at)| (Some(it), at));
        let name = up_to(host, |c| c == ':');
        let is_surely_a_host = name.starts_with('[')
            && host.contains(']')
            && !in_head.is_some_and(|it| it.contains(':'))
            || name == "localhost"
            || name.parse::<Ipv4Addr>().is_ok();
        let Some((_, password)) = head.split_once(':').filter(|_| !is_surely_a_host) else {
            return in_head;
        };
        let (before, after) = self.extent(password).rsplit_once('@')?;
        let has_host = host.split_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_ok());
        let is_git_ref = self.scheme.starts_with("git+")
            && has_host
            && before.contains('/')
            && (before.ends_with(".git")
                || (in_head.is_some() && name.contains('.'))
                || !is_repository(after));
        if is_git_ref { Some(before.rsplit_once('@')?.0) } else { Some(before) }
    }

    /// The longest text that may be this URL, since its password may hold spaces or quotes.
    fn extent(&self, password: &str) -> &'a str {
        let Some(opener) = self.opener else { return self.rest };
        let (word, line) = (up_to(self.rest, char::is_whitespace), up_to(self.rest, |c| c == '\n'));
        let may_be_port = |c: char| c.is_ascii_digit() || matches!(c, '$' | '{');
        let end = match line.find('@') {
            _ if matches!(opener, '\'' | '"') => line.find(opener).unwrap_or(0),
            Some(at) if password.starts_with(|c| !may_be_port(c)) => {
                at + up_to(&line[at..], char::is_whitespace).len()
            }
            _ => 0,
        };
        &self.rest[..end.max(word.len())]
    }
}

/// Whether the text after an `@` is a host and a path, and not a branch such as `feature/x`.
fn is_repository(text: &str) -> bool {
    text.split_once('/').is_some_and(|(host, path)| {
        host.contains(['.', ':']) || host == "localhost" || path.ends_with(".git")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_lose_credentials_and_queries() {
        for (url, shown) in [
            ("https://u:p@h/a?sig=1&b=2", "https://***@h/a?***"),
            ("git+https://tok@h/r.git@v1", "git+https://***@h/r.git@v1"),
            ("git+https://u:p@h/r@feature/x", "git+https://***@h/r@feature/x"),
            ("see pg://me:p@ss@db/x and s3://b/k", "see pg://me:***@db/x and s3://b/k"),
            ("http://a/x,http://u:p@b/y", "http://a/x,http://***@b/y"),
            ("https://h:8443/a?mail=a@b&sig=1", "https://***"),
            ("pip -i 'https://u:1 2@h/x' a@b", "pip -i 'https://***@h/x' a@b"),
            ("URL=redis://:a b@h x", "URL=redis://:***@h x"),
        ] {
            assert_eq!(redact_url(url), shown);
        }
    }

    #[test]
    fn what_cannot_be_a_password_stays() {
        for text in [
            "/plain/path?",
            "hdfs://me@nn:8020/a",
            "https://h/a:b@c",
            "hf://datasets/o/n@v1:2/a@b",
            "http://127.0.0.1:80/a@b",
            "http://[::1]:80/a@b",
            "git+ssh://git@h:22/r.git@v1.2/x",
            "git+http://gitea:3000/r@feature/x",
            "ask http://h:80 or me@h",
            "`s3://b`: ask me@h",
        ] {
            assert_eq!(redact_url(text), text);
        }
    }

    #[test]
    fn a_password_may_hold_any_characters() {
        let signs = || (' '..='~').chain(['é']).filter(|c| *c != '=');
        for (one, other) in signs().flat_map(|one| signs().map(move |other| (one, other))) {
            for password in [format!("{one}{other}Zq"), format!("12{one}Zq{other}Zq")] {
                for scheme in ["https", "pg", "git+https"] {
                    let shown = redact_url(&format!("{scheme}://me:{password}@h.test/r"));
                    assert!(shown.ends_with("***@h.test/r") && !shown.contains("Zq"), "{password}");
                }
            }
        }
    }
}

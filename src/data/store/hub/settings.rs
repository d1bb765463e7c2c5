//! The variables and files of the hub's own client.

use std::path::PathBuf;

use reqwest::header::HeaderValue;
use url::Url;

use crate::base::error::{Error, Result};
use crate::base::secret::{redact_url, withhold};
use crate::os::host::{Facts, read_text};

pub fn endpoint(facts: &Facts) -> Result<Url> {
    let text = facts.var("HF_ENDPOINT").unwrap_or("https://huggingface.co").trim();
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
        Error::settings(format!("HF_ENDPOINT is `{}`", redact_url(text)))
            .hint("give a URL such as https://huggingface.co")
    })
}

/// The value of the `Authorization` header, if the user has a token.
pub fn authorization(facts: &Facts) -> Result<Option<HeaderValue>> {
    let token = match facts.var("HF_TOKEN").or(facts.var("HUGGING_FACE_HUB_TOKEN")) {
        Some(token) => token.into(),
        None => stored_token(facts)?,
    };
    if token.trim().is_empty() {
        return Ok(None);
    }
    // A server may quote it in an error.
    withhold("HF_TOKEN", &token);
    HeaderValue::try_from(format!("Bearer {}", token.trim())).map(Some).map_err(|_| {
        Error::settings("the hub's token holds a stray character")
            .hint("put the token alone in HF_TOKEN, or in its file")
    })
}

fn stored_token(facts: &Facts) -> Result<String> {
    let path = path_in(facts, "HF_TOKEN_PATH").or_else(|| Some(home(facts)?.join("token")));
    let Some(path) = path else { return Ok(String::new()) };
    match read_text(&path) {
        // An image that runs as another user may keep a home that this one cannot enter.
        Err(_) if !path.exists() => Ok(String::new()),
        read => read.map_err(|cause| {
            Error::settings(format!("cannot read the hub's token in {}: {cause}", path.display()))
                .hint("make it readable by this user, or set HF_TOKEN")
        }),
    }
}

/// The folder in which the client looks for repositories.
pub fn cache(facts: &Facts) -> Option<PathBuf> {
    let named = path_in(facts, "HF_HUB_CACHE").or(path_in(facts, "HUGGINGFACE_HUB_CACHE"));
    named.or_else(|| Some(home(facts)?.join("hub")))
}

fn home(facts: &Facts) -> Option<PathBuf> {
    let caches = path_in(facts, "XDG_CACHE_HOME").or(users_home(facts).map(|it| it.join(".cache")));
    path_in(facts, "HF_HOME").or(caches.map(|caches| caches.join("huggingface")))
}

/// The client expands `~` itself, so a Dockerfile's `ENV HF_HOME=~/hf` works.
fn path_in(facts: &Facts, name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(facts.var(name)?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(users_home(facts)?.join(rest)),
        Err(_) => Some(path),
    }
}

fn users_home(facts: &Facts) -> Option<PathBuf> {
    facts.var("HOME").map(Into::into).or_else(std::env::home_dir)
}

//! Keeps a token, and renews it before it expires.

use std::time::{Duration, SystemTime};

use serde_json::Value;
use tokio::sync::Mutex;

use crate::base::error::Error;
use crate::data::fault::Fallible;

const RENEWAL_MARGIN: Duration = Duration::from_secs(5 * 60);
/// For a service that does not say. Asking too often does no harm.
const ASSUMED_LIFE: Duration = Duration::from_secs(5 * 60);

pub struct Token {
    pub text: String,
    expires: SystemTime,
}

impl Token {
    /// The token in a service's answer, whose `field` holds it.
    pub fn in_answer(answer: &str, field: &str) -> Fallible<Self> {
        // The parser's message could quote a secret.
        let answer: Value = serde_json::from_str(answer).unwrap_or_default();
        let is_token =
            |text: &&str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_graphic());
        let text = answer[field].as_str().filter(is_token).ok_or_else(|| {
            Error::settings("the credential service's answer holds no token")
                .hint("check its address")
        })?;
        let after = |start: SystemTime, name: &str| {
            let seconds = answer[name].as_u64().or_else(|| answer[name].as_str()?.parse().ok());
            start.checked_add(Duration::from_secs(seconds?))
        };
        let date = answer["expireTime"].as_str().map(chrono::DateTime::parse_from_rfc3339);
        let expires = after(SystemTime::UNIX_EPOCH, "expires_on")
            .or(after(SystemTime::now(), "expires_in"))
            .or(date.and_then(Result::ok).map(Into::into));
        Ok(Self { text: text.into(), expires: expires.unwrap_or(SystemTime::now() + ASSUMED_LIFE) })
    }
}

/// The token, and when to renew it.
#[derive(Default)]
pub struct Bearer(Mutex<Option<(Token, SystemTime)>>);

impl Bearer {
    /// Awaits `renewal` only if it is due. If that fails, the old token serves while it lasts.
    pub async fn get(&self, renewal: impl Future<Output = Fallible<Token>>) -> Fallible<String> {
        let mut held = self.0.lock().await;
        if let Some((token, renew_at)) = &mut *held {
            if SystemTime::now() < *renew_at {
                return Ok(token.text.clone());
            }
            // Set before the renewal, which its caller may give up on.
            *renew_at = renewal_time(token);
        }
        match renewal.await {
            Ok(token) => {
                let renew_at = renewal_time(&token);
                Ok(held.insert((token, renew_at)).0.text.clone())
            }
            Err(fault) => {
                let old = held.as_ref().filter(|(old, _)| SystemTime::now() < old.expires);
                old.map(|(old, _)| old.text.clone()).ok_or(fault)
            }
        }
    }
}

fn renewal_time(token: &Token) -> SystemTime {
    let left = token.expires.duration_since(SystemTime::now()).unwrap_or_default();
    token.expires - (left / 2).min(RENEWAL_MARGIN)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::fault::Fault;

    #[tokio::test]
    async fn a_token_serves_until_it_expires_if_its_renewal_fails() {
        let (now, down) = (SystemTime::now(), || async { Err(Fault::closed_early()) });
        for (expires, serves) in [(now + RENEWAL_MARGIN, true), (now, false)] {
            let bearer = Bearer(Some((Token { text: "old".into(), expires }, now)).into());
            assert_eq!(bearer.get(down()).await.ok(), serves.then(|| "old".into()));
        }
    }
}

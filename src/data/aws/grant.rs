//! Keys as the sources of credentials give them, and the signing with them.

use std::sync::Arc;
use std::time::SystemTime;

use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::{HttpRequest, HttpRequestBody};
use serde::Deserialize;

use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::data::fault::Fallible;
use crate::data::xml;
use crate::os::host::Facts;

pub struct Grant {
    pub keys: Arc<AwsCredential>,
    pub expires: Option<SystemTime>,
}

impl Grant {
    /// `None` if neither the id nor the secret is set.
    pub fn of([id, secret, token]: [Option<&str>; 3]) -> Fallible<Option<Self>> {
        let (id, secret) = match (id, secret) {
            (None, None) => return Ok(None),
            (Some(id), Some(secret)) => (id.trim(), secret.trim()),
            _ => {
                let cause = "only one of the access key's id and its secret is set";
                return Err(Error::settings(cause).hint("set both").into());
            }
        };
        let token = token.map(str::trim).filter(|token| !token.is_empty());
        // They go into headers.
        if !id.bytes().chain(token.unwrap_or_default().bytes()).all(|it| it.is_ascii_graphic()) {
            let cause = "the access key's id or the session token holds a stray character";
            return Err(Error::settings(cause).into());
        }
        let token = token.map(Into::into);
        let keys = AwsCredential { key_id: id.into(), secret_key: secret.into(), token };
        Ok(Some(Self { keys: keys.into(), expires: None }))
    }

    pub fn in_variables(facts: &Facts) -> Fallible<Option<Self>> {
        let names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
        Self::of(names.map(|name| facts.var(name)))
    }

    pub fn from_xml(answer: &str) -> Fallible<Self> {
        let names = ["AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration"];
        Self::from_fields(names.map(|name| xml::text_of(answer, name)))
    }

    pub fn from_json(json: &str) -> Fallible<Self> {
        #[derive(Deserialize, Default)]
        #[serde(rename_all = "PascalCase")]
        struct Answer {
            access_key_id: Option<String>,
            secret_access_key: Option<String>,
            #[serde(alias = "SessionToken")]
            token: Option<String>,
            expiration: Option<String>,
        }
        // The parser's message could quote a secret.
        let it: Answer = serde_json::from_str(json).unwrap_or_default();
        Self::from_fields([it.access_key_id, it.secret_access_key, it.token, it.expiration])
    }

    fn from_fields([fields @ .., expiry]: [Option<String>; 4]) -> Fallible<Self> {
        let grant = Self::of(fields.each_ref().map(Option::as_deref))?
            .ok_or_else(|| Error::settings("the credential source's answer holds no keys"))?;
        let expires = expiry.and_then(|time| chrono::DateTime::parse_from_rfc3339(&time).ok());
        Ok(Self { expires: expires.map(Into::into), ..grant })
    }
}

/// Signs a request that has no body, with Signature Version 4.
pub fn sign(
    request: &mut reqwest::Request,
    credential: &AwsCredential,
    service: &str,
    region: &str,
) -> Result<()> {
    let doing = "cannot sign the request";
    let mut signed = HttpRequest::new(HttpRequestBody::empty());
    *signed.method_mut() = request.method().clone();
    *signed.uri_mut() = request.url().as_str().parse().or_error(ErrorKind::Settings, doing)?;
    *signed.headers_mut() = request.headers().clone();
    AwsAuthorizer::new(credential, service, region)
        .try_authorize(&mut signed, None)
        .or_error(ErrorKind::Settings, doing)?;
    *request.headers_mut() = signed.headers().clone();
    Ok(())
}

//! Signs a request that another cloud sends to STS, to learn whose keys these are.
//!
//! `object_store` signs S3's checksum header too, which is not among those that Google documents.

use std::time::SystemTime;

use object_store::aws::AwsCredential;
use ring::{digest, hmac};
use url::{Position, Url};

/// All headers of an empty POST to `url`, under Signature Version 4. `own` sorts after Amazon's.
pub fn headers(
    url: &Url,
    own: (&'static str, &str),
    keys: &AwsCredential,
    region: &str,
    now: SystemTime,
) -> Vec<(&'static str, String)> {
    let time = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':'], "");
    let host = &url[Position::BeforeHost..Position::AfterPort];
    let mut headers = vec![("host", host.to_owned()), ("x-amz-date", time.clone())];
    headers.extend(keys.token.clone().map(|token| ("x-amz-security-token", token)));
    headers.push((own.0, own.1.into()));

    let sha256 = |text: &str| hex::encode(digest::digest(&digest::SHA256, text.as_bytes()));
    let names = Vec::from_iter(headers.iter().map(|header| header.0)).join(";");
    let lines = String::from_iter(headers.iter().map(|(name, value)| format!("{name}:{value}\n")));
    let mut query = Vec::from_iter(url.query().unwrap_or_default().split('&'));
    query.sort_unstable();
    let request = ["POST", url.path(), &query.join("&"), &lines, &names, &sha256("")].join("\n");
    let scope = format!("{time:.8}/{region}/sts/aws4_request");
    let statement = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(&request));
    let mut signature = format!("AWS4{}", keys.secret_key).into_bytes();
    for part in scope.split('/').chain([&*statement]) {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &signature);
        signature = hmac::sign(&key, part.as_bytes()).as_ref().into();
    }
    let (id, signature) = (&keys.key_id, hex::encode(signature));
    let parts = format!("Credential={id}/{scope}, SignedHeaders={names}, Signature={signature}");
    headers.push(("Authorization", format!("AWS4-HMAC-SHA256 {parts}")));
    headers
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The signature is the one that google-auth for Python makes of the same request.
    #[test]
    fn a_request_is_signed_as_googles_client_signs_it() {
        let url = "https://sts.eu-west-1.amazonaws.com?Action=GetCallerIdentity&Version=2011-06-15";
        let keys =
            AwsCredential { key_id: "id".into(), secret_key: "s".into(), token: Some("t".into()) };
        let now = humantime::parse_rfc3339("2025-01-02T03:04:05Z").unwrap();
        let own = ("x-goog-cloud-target-resource", "//pool");
        let signed = headers(&url.parse().unwrap(), own, &keys, "eu-west-1", now).pop().unwrap().1;
        let signature = "c9c367ac251132e07fd54421ad6c6b260d263456da124472b8fbc05671c04096";
        assert!(signed.ends_with(signature), "{signed}");
    }
}

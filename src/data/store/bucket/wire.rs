//! What the stores say of objects, in listings and in headers.

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, SecondsFormat};
use percent_encoding::percent_decode_str;
use reqwest::header::HeaderMap;
use reqwest::{Method, Response, StatusCode};
use serde::Deserialize;

use super::client::{Call, Client, Cloud, Refusal};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, scrub};
use crate::data::folders::Time;
use crate::data::net::{self, header_text};
use crate::data::xml;

/// The metadata that holds `Outgoing::stamp`. Azure allows no dash in the name, and proxies drop
/// headers with an underscore.
pub const STAMP: &str = "trainitstamp";

/// One object in a bucket.
#[derive(Debug, Clone, Default)]
pub struct Entry {
    pub key: String,
    pub size: Option<u64>,
    pub version: Option<String>,
    pub time: Option<Time>,
    /// In hex, where the store has it apart from the version.
    pub md5: Option<String>,
    /// A real folder, of Azure's hierarchical namespace.
    pub is_folder: bool,
}

struct Page {
    entries: Vec<Entry>,
    /// Leads to the next page, if there is one.
    token: Option<String>,
}

impl Entry {
    fn folder(key: String) -> Self {
        Self { key, is_folder: true, ..Self::default() }
    }

    pub fn answered(key: &str, response: &Response) -> Self {
        let text = |name| header_text(response.headers(), name);
        let size = match response.status() {
            StatusCode::PARTIAL_CONTENT => net::content_range(response.headers()).map(|it| it.1),
            _ => text("content-length").and_then(|size| size.parse().ok()),
        };
        let time = text("last-modified").and_then(parse_time);
        Self {
            key: key.into(),
            size,
            version: version(text("etag"), time),
            time,
            md5: text("content-md5").and_then(hex_of_base64),
            is_folder: text("x-ms-resource-type").is_some_and(|kind| kind != "file")
                || text("x-ms-meta-hdi_isfolder") == Some("true"),
        }
    }
}

pub fn metadata<'a>(client: &Client, headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    header_text(headers, &format!("{}-meta-{name}", client.prefix()))
}

/// Listings and answers differ in how they quote the tag.
pub fn bare_tag(tag: &str) -> &str {
    tag.trim_start_matches("W/").trim_matches('"')
}

fn version(tag: Option<&str>, time: Option<Time>) -> Option<String> {
    tag.map(|tag| bare_tag(tag).into()).or(time.map(|time| time.seconds.to_string()))
}

fn parse_time(text: &str) -> Option<Time> {
    let time = DateTime::parse_from_rfc3339(text).or_else(|_| DateTime::parse_from_rfc2822(text));
    Some(Time::from_millis(time.ok()?.timestamp_millis()))
}

/// A file's time as rclone keeps it in metadata: a date, or for S3 seconds with a fraction.
pub fn format_mtime(cloud: Cloud, time: Time) -> String {
    match DateTime::from_timestamp(time.seconds, time.nanos).filter(|_| cloud != Cloud::S3) {
        Some(date) => date.to_rfc3339_opts(SecondsFormat::Nanos, true),
        None => format!("{}.{:09}", time.seconds, time.nanos),
    }
}

pub fn parse_mtime(text: &str) -> Option<Time> {
    if let Ok(date) = DateTime::parse_from_rfc3339(text) {
        let nanos = date.timestamp_subsec_nanos().min(999_999_999);
        return Some(Time { seconds: date.timestamp(), nanos });
    }
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    // A larger number counts something finer than seconds.
    let seconds = seconds.parse().ok().filter(|seconds: &i64| seconds.unsigned_abs() < 1 << 33)?;
    Some(Time { seconds, nanos: format!("{fraction:0<9.9}").parse().ok()? })
}

fn hex_of_base64(text: &str) -> Option<String> {
    BASE64_STANDARD.decode(text).ok().filter(|bytes| !bytes.is_empty()).map(hex::encode)
}

/// The answer to a HEAD, or `None` if no such object is there.
pub async fn head(client: &Client, key: &str) -> Fallible<Option<Response>> {
    let mut call = Call::new(Method::HEAD, key);
    call.accepts_gzip = client.cloud == Cloud::Google;
    match client.ask(&call).await? {
        Err(Refusal { status: StatusCode::NOT_FOUND, .. }) => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

/// Gives `each` the keys that start with `prefix`. Retries. Returns whether it came to their end.
pub async fn list(
    client: &Client,
    prefix: &str,
    most_pages: usize,
    mut each: impl FnMut(Entry) + Send,
) -> Fallible<bool> {
    pages(client, prefix, None, most_pages, &mut each).await
}

/// The objects right in `folder`, and its folders, whose keys end in a slash. Retries.
pub async fn list_level(client: &Client, folder: &str) -> Fallible<Vec<Entry>> {
    let mut entries = Vec::new();
    pages(client, folder, Some("/"), usize::MAX, &mut |entry| entries.push(entry)).await?;
    Ok(entries)
}

async fn pages(
    client: &Client,
    prefix: &str,
    delimiter: Option<&str>,
    most_pages: usize,
    mut each: &mut (dyn FnMut(Entry) + Send),
) -> Fallible<bool> {
    let mut token = None;
    for _ in 0..most_pages {
        let page = page(client, prefix, delimiter, token.as_deref()).await?;
        page.entries.into_iter().for_each(&mut each);
        let Some(next) = page.token else { return Ok(true) };
        token = Some(next);
    }
    Ok(false)
}

async fn page(
    client: &Client,
    prefix: &str,
    delimiter: Option<&str>,
    token: Option<&str>,
) -> Fallible<Page> {
    let call = Call::new(Method::GET, "");
    let (mut call, token_name) = match client.cloud {
        // XML cannot hold control characters, which S3 allows in a key.
        Cloud::S3 => {
            (call.query("list-type", 2).query("encoding-type", "url"), "continuation-token")
        }
        Cloud::Google => (call.query("list-type", 2), "continuation-token"),
        Cloud::Azure => (call.query("restype", "container").query("comp", "list"), "marker"),
    };
    let prefix = Some(prefix).filter(|it| !it.is_empty());
    for (name, value) in [("prefix", prefix), ("delimiter", delimiter), (token_name, token)] {
        call = value.into_iter().fold(call, |call, value| call.query(name, value));
    }
    let attempt = || async { parse(client.cloud, &client.text(client.send(&call).await?).await?) };
    let page = client.retry(attempt).await?;
    if page.token.is_some() && page.token.as_deref() == token {
        return Err(unfit("it sends the same page again"));
    }
    Ok(page)
}

fn unfit(why: &str) -> Fault {
    let cause = format!("the store's listing cannot be used: {why}");
    Error::settings(cause).hint("check the endpoint").into()
}

fn parse(cloud: Cloud, answer: &str) -> Fallible<Page> {
    let root = xml::root(answer).unwrap_or_default();
    let page = match cloud {
        Cloud::Azure if root == "EnumerationResults" => {
            quick_xml::de::from_str(answer).map(AzurePage::into_page)
        }
        Cloud::S3 | Cloud::Google if root.starts_with("ListBucket") => {
            quick_xml::de::from_str(answer).map(S3Page::into_page)
        }
        _ if root.is_empty() && answer.starts_with('<') => return Err(cut_short()),
        _ => return Err(Refusal::in_body(answer).map_or_else(|| unfit("it is none"), Into::into)),
    };
    page.map_err(|cause| match xml::closes(answer, &root) {
        true => unfit(&scrub(&cause.to_string())),
        false => cut_short(),
    })?
}

fn cut_short() -> Fault {
    Fault::Retryable("the listing was cut short".into())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3Page {
    #[serde(default)]
    contents: Vec<S3Entry>,
    #[serde(default)]
    common_prefixes: Vec<S3Folder>,
    encoding_type: Option<String>,
    is_truncated: Option<String>,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3Entry {
    key: String,
    size: u64,
    e_tag: Option<String>,
    last_modified: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3Folder {
    prefix: String,
}

impl S3Page {
    fn into_page(self) -> Fallible<Page> {
        let token = self.next_continuation_token.filter(|token| !token.is_empty());
        if token.is_none() && self.is_truncated.as_deref() == Some("true") {
            return Err(unfit("it is incomplete, and does not say how to go on"));
        }
        let encoded = self.encoding_type.as_deref() == Some("url");
        let key = |key: String| if encoded { decode(&key.replace('+', " ")) } else { key };
        let folders = self.common_prefixes.into_iter().map(|it| Entry::folder(key(it.prefix)));
        let entries = self.contents.into_iter().map(|found| {
            let time = found.last_modified.as_deref().and_then(parse_time);
            Entry {
                key: key(found.key),
                size: Some(found.size),
                version: version(found.e_tag.as_deref(), time),
                time,
                ..Entry::default()
            }
        });
        Ok(Page { entries: entries.chain(folders).collect(), token })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AzurePage {
    blobs: Blobs,
    next_marker: Option<String>,
}

#[derive(Deserialize)]
struct Blobs {
    #[serde(rename = "Blob", default)]
    all: Vec<Blob>,
    #[serde(rename = "BlobPrefix", default)]
    folders: Vec<BlobFolder>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BlobFolder {
    name: BlobName,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blob {
    name: BlobName,
    properties: Properties,
}

#[derive(Deserialize)]
struct BlobName {
    #[serde(rename = "@Encoded", default)]
    encoded: bool,
    #[serde(rename = "$text")]
    text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Properties {
    #[serde(rename = "Content-Length")]
    size: u64,
    #[serde(rename = "Last-Modified")]
    time: Option<String>,
    #[serde(rename = "Content-MD5")]
    md5: Option<String>,
    etag: Option<String>,
    resource_type: Option<String>,
}

impl AzurePage {
    fn into_page(self) -> Fallible<Page> {
        let key = |name: BlobName| if name.encoded { decode(&name.text) } else { name.text };
        let folders = self.blobs.folders.into_iter().map(|it| Entry::folder(key(it.name)));
        let entries = self.blobs.all.into_iter().map(|Blob { name, properties: found }| {
            let time = found.time.as_deref().and_then(parse_time);
            Entry {
                key: key(name),
                size: Some(found.size),
                version: version(found.etag.as_deref(), time),
                time,
                md5: found.md5.as_deref().and_then(hex_of_base64),
                is_folder: found.resource_type.as_deref() == Some("directory"),
            }
        });
        Ok(Page {
            entries: entries.chain(folders).collect(),
            token: self.next_marker.filter(|it| !it.is_empty()),
        })
    }
}

fn decode(key: &str) -> String {
    percent_decode_str(key).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(cloud: Cloud, xml: &str) -> Vec<String> {
        parse(cloud, xml).unwrap().entries.into_iter().map(|entry| entry.key).collect()
    }

    #[test]
    fn keys_come_out_of_a_listing_exactly() {
        let s3 = |key: &str, more: &str| {
            let entry = format!("<Contents><Key>{key}</Key><Size>1</Size></Contents>");
            keys(Cloud::S3, &format!("<ListBucketResult>{entry}{more}</ListBucketResult>"))
        };
        assert_eq!(s3("a+b%2B%01//c", "<EncodingType>url</EncodingType>"), ["a b+\x01//c"]);
        assert_eq!(s3(" a+%41&amp;&#x1;&#13;\n ", ""), [" a+%41&\x01\r\n "]);
        let blob = |name| {
            format!(
                "<Blob>{name}<Properties><Content-Length>1</Content-Length></Properties></Blob>"
            )
        };
        let blobs = blob("<Name Encoded=\"true\">a+%01</Name>") + &blob("<Name>b%01 </Name>");
        let xml =
            format!("\u{feff}<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>");
        assert_eq!(keys(Cloud::Azure, &xml), ["a+\x01", "b%01 "]);
    }

    #[test]
    fn folders_may_stand_between_objects() {
        let blob = "<Blob><Name>a</Name><Properties><Content-Length>1</Content-Length></Properties></Blob>";
        let all = format!("{blob}<BlobPrefix><Name>b/</Name></BlobPrefix>{blob}");
        let xml = format!("<EnumerationResults><Blobs>{all}</Blobs></EnumerationResults>");
        assert_eq!(keys(Cloud::Azure, &xml), ["a", "a", "b/"]);
    }

    #[test]
    fn a_part_of_a_listing_is_never_taken_for_all() {
        let entry = "<Contents><Key>a</Key><Size>1</Size></Contents>";
        for cut in [&format!("<ListBucketResult>{entry}"), "<ListBucketResult xml"] {
            assert!(matches!(parse(Cloud::S3, cut), Err(Fault::Retryable(_))), "{cut}");
        }
        let old =
            format!("<ListBucketResult><IsTruncated>true</IsTruncated>{entry}</ListBucketResult>");
        for xml in [old.as_str(), "<html><body>Sign in</body></html>"] {
            assert!(matches!(parse(Cloud::S3, xml), Err(Fault::Fatal(_))), "{xml}");
        }
    }
}

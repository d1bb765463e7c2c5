//! A bucket `box` that speaks S3's, Google's and Azure's dialects, with faults that a test scripts.
//! It checks no signatures.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread::{sleep, spawn};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::servers::{Answer, Asked, read_request};

pub const CLOUDS: [&str; 3] = ["s3", "gs", "az"];
/// The headers that ask for a key to be free.
pub const CONDITIONS: [&str; 2] = ["if-none-match", "x-goog-if-generation-match"];

pub enum Reply {
    Whole(Answer),
    /// In chunks with no length, after so many spaces, 100 ms apart.
    Trickled(Answer, u32),
    HangUp,
    Silence,
}

#[derive(Clone, Default)]
pub struct Stored {
    pub body: Vec<u8>,
    pub tag: String,
    pub headers: Vec<(String, String)>,
}

#[derive(Default)]
pub struct Bucket {
    pub objects: Mutex<BTreeMap<String, Stored>>,
    /// Multipart uploads that are neither completed nor aborted, with their objects' headers.
    pub uploads: Mutex<HashMap<String, Vec<(String, String)>>>,
    parts: Mutex<HashMap<String, Vec<u8>>>,
    /// Without their bodies.
    asked: Mutex<Vec<Asked>>,
    /// The pause after each 64 KiB that is read.
    pub read_pause: Mutex<Duration>,
}

pub struct Mock {
    pub url: String,
    pub bucket: Arc<Bucket>,
}

struct Slow<'a>(&'a TcpStream, Duration);

impl Read for Slow<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let most = buffer.len().min(64 << 10);
        let length = self.0.read(&mut buffer[..most])?;
        sleep(self.1 * length as u32 / (64 << 10));
        Ok(length)
    }
}

impl Mock {
    pub fn plain() -> Self {
        Self::start(|_, _| None)
    }

    /// `script` may answer in the bucket's place.
    pub fn start(
        script: impl Fn(&Asked, &Bucket) -> Option<Reply> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (bucket, script) = (Arc::new(Bucket::default()), Arc::new(script));
        let served = bucket.clone();
        spawn(move || {
            for connection in listener.incoming().flatten() {
                let (bucket, script) = (served.clone(), script.clone());
                spawn(move || {
                    let pause = *bucket.read_pause.lock().unwrap();
                    let mut asked = read_request(Slow(&connection, pause))?;
                    let body = std::mem::take(&mut asked.body);
                    bucket.asked.lock().unwrap().push(asked.clone());
                    asked.body = body;
                    let reply = script(&asked, &bucket);
                    let reply = reply.unwrap_or_else(|| Reply::Whole(bucket.answer(&asked)));
                    send(reply, asked.method == "HEAD", connection).ok()
                });
            }
        });
        Self { url, bucket }
    }

    pub fn with(self, objects: &[(&str, &str)]) -> Self {
        objects.iter().for_each(|(key, body)| self.bucket.put(key, body.as_bytes(), Vec::new()));
        self
    }

    /// Points every cloud's client here, and everything else at this server as a proxy.
    pub fn aim<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let url = self.url.as_str();
        command.envs([
            ("AWS_ENDPOINT_URL", url),
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
            ("STORAGE_EMULATOR_HOST", url),
            (
                "AZURE_STORAGE_CONNECTION_STRING",
                &format!("AccountName=lab;AccountKey=a2V5;BlobEndpoint={url}"),
            ),
            ("HTTPS_PROXY", url),
        ])
    }
}

fn send(reply: Reply, head_only: bool, mut connection: TcpStream) -> std::io::Result<()> {
    let (answer, spaces) = match reply {
        Reply::Whole(answer) => (answer, None),
        Reply::Trickled(answer, spaces) => (answer, Some(spaces)),
        Reply::HangUp => return Ok(()),
        Reply::Silence => return connection.read(&mut [0]).map(drop),
    };
    let mut head = format!("HTTP/1.1 {} X\r\nConnection: close\r\n", answer.status);
    head.extend(answer.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    match spaces {
        Some(_) => head += "Transfer-Encoding: chunked\r\n",
        None if head.contains("Content-Length") => {}
        None => head += &format!("Content-Length: {}\r\n", answer.body.len()),
    }
    connection.write_all(format!("{head}\r\n").as_bytes())?;
    let Some(spaces) = spaces.filter(|_| !head_only) else {
        return connection.write_all(if head_only { &[] } else { &answer.body });
    };
    for _ in 0..spaces {
        connection.write_all(b"1\r\n \r\n")?;
        sleep(Duration::from_millis(100));
    }
    for chunk in answer.body.chunks(50_000).chain([&[][..]]) {
        connection
            .write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())?;
    }
    Ok(())
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8().unwrap().into()
}

pub fn key(asked: &Asked) -> String {
    key_in(&asked.target)
}

fn key_in(url: &str) -> String {
    let path = url.split('?').next().unwrap();
    decode(path.split_once("box/").map_or("", |(_, key)| key))
}

pub fn parameter(asked: &Asked, name: &str) -> Option<String> {
    let mut pairs = asked.target.split_once('?')?.1.split('&');
    pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(decode)
}

pub fn error(status: u16, code: &str) -> Answer {
    Answer::new(status, format!("<Error><Code>{code}</Code><Message>as scripted</Message></Error>"))
}

fn elements<'a>(xml: &'a str, name: &str) -> Vec<&'a str> {
    let opening = format!("<{name}>");
    xml.split(&opening).skip(1).map(|rest| rest.split('<').next().unwrap()).collect()
}

impl Bucket {
    pub fn put(&self, key: &str, body: &[u8], headers: Vec<(String, String)>) {
        let stored = Stored { body: body.into(), tag: hex::encode(Md5::digest(body)), headers };
        self.objects.lock().unwrap().insert(key.into(), stored);
    }

    pub fn get(&self, key: &str) -> Option<Stored> {
        self.objects.lock().unwrap().get(key).cloned()
    }

    pub fn keys(&self) -> Vec<String> {
        self.objects.lock().unwrap().keys().cloned().collect()
    }

    pub fn asked(&self) -> Vec<Asked> {
        self.asked.lock().unwrap().clone()
    }

    /// How many requests so far, the present one included, have this method and these words.
    pub fn count(&self, method: &str, words: &str) -> usize {
        let asked = self.asked.lock().unwrap();
        asked.iter().filter(|it| it.method == method && it.target.contains(words)).count()
    }

    pub fn answer(&self, asked: &Asked) -> Answer {
        let (key, upload) = (key(asked), parameter(asked, "uploadId"));
        let metadata =
            asked.headers.clone().into_iter().filter(|(name, _)| name.contains("-meta-"));
        let source = asked.headers.iter().find(|(name, _)| name.ends_with("-copy-source"));
        let md5 = Md5::digest(&asked.body);
        if !["", &BASE64_STANDARD.encode(md5)].contains(&asked.header("content-md5")) {
            return error(400, "InvalidDigest");
        }
        let done = Answer::new(200, "").with("ETag", format!("\"{}\"", hex::encode(md5)));
        let part = upload.as_ref().zip(parameter(asked, "partNumber"));
        let part = part.map(|(upload, number)| format!("{upload} {number}"));
        let text = || std::str::from_utf8(&asked.body).unwrap();
        let is_conditional = CONDITIONS.iter().any(|name| !asked.header(name).is_empty());
        if is_conditional && self.get(&key).is_some() {
            return match asked.header("x-ms-version") {
                "" => error(412, "PreconditionFailed"),
                _ => error(409, "BlobAlreadyExists"),
            };
        }
        match (&*asked.method, upload, part.or(parameter(asked, "blockid"))) {
            ("CONNECT", ..) => Answer::new(403, ""),
            ("GET", ..) if key.is_empty() => self.list(asked),
            ("GET" | "HEAD", ..) => self.read(asked, &key),
            (_, Some(id), _) if !self.uploads.lock().unwrap().contains_key(&id) => {
                error(404, "NoSuchUpload")
            }
            ("PUT", _, Some(part)) => {
                self.parts.lock().unwrap().insert(part, asked.body.clone());
                done
            }
            ("POST", None, _) => {
                let id = format!("u+{}", self.count("POST", ""));
                self.uploads.lock().unwrap().insert(id.clone(), metadata.collect());
                Answer::new(200, format!("<R><UploadId>{id}</UploadId></R>"))
            }
            ("POST", Some(id), _) => {
                let parts =
                    elements(text(), "PartNumber").into_iter().map(|it| format!("{id} {it}"));
                let headers = self.uploads.lock().unwrap().remove(&id).unwrap();
                self.join(&key, parts.collect(), headers);
                Answer::new(200, "<CompleteMultipartUploadResult></CompleteMultipartUploadResult>")
            }
            ("PUT", ..) if parameter(asked, "comp").is_some() => {
                let blocks = elements(text(), "Latest").into_iter().map(Into::into);
                self.join(&key, blocks.collect(), metadata.collect());
                done
            }
            ("PUT", ..) if source.is_some() => {
                let copy = self.get(&key_in(source.unwrap().1)).unwrap();
                self.objects.lock().unwrap().insert(key, copy);
                Answer::new(200, "<CopyObjectResult></CopyObjectResult>")
                    .with("x-ms-copy-status", "pending")
            }
            ("PUT", ..) => {
                self.put(&key, &asked.body, metadata.collect());
                done
            }
            (_, Some(id), _) => {
                self.uploads.lock().unwrap().remove(&id);
                Answer::new(204, "")
            }
            _ => {
                self.objects.lock().unwrap().remove(&key);
                Answer::new(204, "")
            }
        }
    }

    /// The tag tells nothing of the bytes, as on Google's and Azure's stores.
    fn join(&self, key: &str, names: Vec<String>, headers: Vec<(String, String)>) {
        let parts = self.parts.lock().unwrap();
        let body = names.iter().map(|name| &parts[name][..]).collect::<Vec<_>>().concat();
        let tag = format!("joined{}", self.asked().len());
        self.objects.lock().unwrap().insert(key.into(), Stored { body, tag, headers });
    }

    fn read(&self, asked: &Asked, key: &str) -> Answer {
        let Some(stored) = self.get(key) else { return error(404, "NoSuchKey") };
        let answer = Answer::file(asked, &stored.body, &stored.tag);
        stored
            .headers
            .into_iter()
            .fold(answer, |answer, (name, value)| answer.with(name.leak(), value))
    }

    fn list(&self, asked: &Asked) -> Answer {
        const PAGE: usize = 50;
        let prefix = parameter(asked, "prefix").unwrap_or_default();
        let token = parameter(asked, "continuation-token").or(parameter(asked, "marker"));
        let start = token.map_or(0, |token| token.parse().unwrap());
        let objects = self.objects.lock().unwrap();
        let all: Vec<_> = objects.iter().filter(|(key, _)| key.starts_with(&prefix)).collect();
        let next =
            if start + PAGE < all.len() { (start + PAGE).to_string() } else { String::new() };
        let (azure, encodes) =
            (parameter(asked, "comp").is_some(), parameter(asked, "encoding-type"));
        let rows = all.iter().skip(start).take(PAGE).map(|(key, Stored { body, tag, .. })| {
            let (size, encoded) = (body.len(), utf8_percent_encode(key, NON_ALPHANUMERIC).to_string());
            let escaped: String = key.chars().map(|c| format!("&#{};", c as u32)).collect();
            let key = if encodes.is_some() { encoded.replace("%20", "+") } else { escaped };
            match azure {
                true => format!(
                    "<Blob><Name Encoded=\"true\">{encoded}</Name><Properties><Etag>{tag}</Etag>\
                     <Content-Length>{size}</Content-Length><Content-MD5 /></Properties></Blob>"
                ),
                false => format!(
                    "<Contents><Key>{key}</Key><Size>{size}</Size><ETag>&quot;{tag}&quot;</ETag></Contents>"
                ),
            }
        });
        let (rows, encoding): (String, _) = (rows.collect(), encodes.clone().unwrap_or_default());
        Answer::new(
            200,
            match azure {
                true => format!(
                    "<EnumerationResults><Blobs>{rows}</Blobs><NextMarker>{next}</NextMarker></EnumerationResults>"
                ),
                false => format!(
                    "<ListBucketResult>{rows}<EncodingType>{encoding}</EncodingType>\
                 <NextContinuationToken>{next}</NextContinuationToken></ListBucketResult>"
                ),
            },
        )
    }
}

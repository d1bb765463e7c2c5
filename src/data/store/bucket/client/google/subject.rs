//! The proof of identity that an external account's `credential_source` leads to.

use std::time::{Duration, SystemTime};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde_json::{Value, json};

use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::data::aws::{self, Credentials, Grant, Search};
use crate::data::fault::{Fallible, Fault, scrub};
use crate::data::store::bucket::client::tokens::Transport;
use crate::data::transfer::{Child, child, within};
use crate::os::host::{Facts, decode_lossy, read_text};

const ALLOW_EXECUTABLES: &str = "GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES";
const USUAL_TIMEOUT_MILLIS: u64 = 30_000;
const REMAKE: &str = "make the file with `gcloud iam workload-identity-pools create-cred-config`";

pub fn required<'a>(object: &'a Value, name: &str) -> Result<&'a str> {
    object[name].as_str().ok_or_else(|| Error::settings(format!("it has no `{name}`")).hint(REMAKE))
}

pub struct Subject<'a> {
    pub account: &'a Value,
    pub facts: &'a Facts,
    pub transport: &'a Transport,
}

impl Subject<'_> {
    /// Fetched anew for each exchange, since the platform replaces it.
    pub async fn token(&self) -> Fallible<String> {
        let source = &self.account["credential_source"];
        let text = match source["environment_id"].as_str() {
            Some("aws1") => return self.of_aws(source).await,
            Some(_) => return Err(unknown_source()),
            None if source["executable"].is_object() => {
                return self.of_program(&source["executable"]).await;
            }
            None => match (source["file"].as_str(), source["url"].as_str()) {
                (Some(path), _) => read_text(path.as_ref()).map_err(|cause| {
                    Error::settings(format!("cannot read {path}: {cause}"))
                        .hint("check that the token's volume is mounted there")
                })?,
                (None, Some(url)) => {
                    let headers = source["headers"].as_object().into_iter().flatten();
                    let headers = headers.filter_map(|(name, it)| Some((&**name, it.as_str()?)));
                    self.get(url, &Vec::from_iter(headers)).await?
                }
                (None, None) => return Err(unknown_source()),
            },
        };
        let token = match source["format"]["type"] == "json" {
            true => {
                let field = required(&source["format"], "subject_token_field_name")?;
                parse(&text)[field].as_str().unwrap_or_default().into()
            }
            false => text.trim().to_owned(),
        };
        if token.is_empty() {
            let error = Error::settings("its `credential_source` gives no token");
            return Err(error.hint("check the file or URL that it names, and its `format`").into());
        }
        Ok(token)
    }

    async fn get(&self, url: &str, headers: &[(&str, &str)]) -> Fallible<String> {
        self.transport.ask(Method::GET, url, headers, String::new()).await
    }

    async fn of_program(&self, executable: &Value) -> Fallible<String> {
        if self.facts.var(ALLOW_EXECUTABLES) != Some("1") {
            let hint = format!("if you trust the file, set {ALLOW_EXECUTABLES}=1");
            return Err(Error::settings("it would run a program").hint(hint).into());
        }
        let kept_in = executable["output_file"].as_str();
        let kept = kept_in.and_then(|path| read_text(path.as_ref()).ok());
        if let Some(token) = kept.and_then(|text| in_output(&parse(&text))) {
            return Ok(token);
        }
        let argv = shlex::split(required(executable, "command")?).unwrap_or_default();
        let (program, args) = argv
            .split_first()
            .ok_or_else(|| Error::settings("its `command` is no command").hint(REMAKE))?;
        let url = self.account["service_account_impersonation_url"].as_str();
        let email =
            url.and_then(|url| url.rsplit('/').next()?.strip_suffix(":generateAccessToken"));
        let mut command = child::command(program, self.facts);
        command.args(args);
        for (name, value) in [
            ("AUDIENCE", self.account["audience"].as_str()),
            ("TOKEN_TYPE", self.account["subject_token_type"].as_str()),
            ("IMPERSONATED_EMAIL", email),
            ("OUTPUT_FILE", kept_in),
            ("INTERACTIVE", Some("0")),
        ] {
            command.envs(value.map(|value| (format!("GOOGLE_EXTERNAL_ACCOUNT_{name}"), value)));
        }
        let millis = executable["timeout_millis"].as_u64().unwrap_or(USUAL_TIMEOUT_MILLIS);
        let (limit, mut output) = (Duration::from_millis(millis), Vec::new());
        let failed = |said: &str| {
            let cause = format!("{program} gave no valid token: {}", scrub(said));
            Fault::from(Error::settings(cause).hint("run it by hand to see why"))
        };
        // A program that cannot be started will not start at a later try either.
        let mut child = Child::spawn(command, limit).map_err(|why| failed(&why.to_string()))?;
        let running = async {
            while let Some(bytes) = child.next(failed).await? {
                output.extend_from_slice(&bytes);
            }
            Ok(())
        };
        let ended = within(limit, running).await.flatten().map_err(|fault| match fault {
            Fault::Retryable(cause) => Fault::Retryable(format!("{program} gave {cause}")),
            fault => fault,
        });
        let output = parse(&decode_lossy(&output));
        if let Some(message) = output["message"].as_str().filter(|_| output["success"] == false) {
            return Err(failed(message));
        }
        ended?;
        in_output(&output).ok_or_else(|| failed("its output has expired, or has another form"))
    }

    /// A signed request that Google passes on to AWS, to learn who made it.
    async fn of_aws(&self, source: &Value) -> Fallible<String> {
        let region = self.facts.var("AWS_REGION").or(self.facts.var("AWS_DEFAULT_REGION"));
        let (keys, roles) = (Grant::in_variables(self.facts)?, source["url"].as_str());
        let needs_metadata = region.is_none() || (keys.is_none() && roles.is_some());
        let ticket = match source["imdsv2_session_token_url"].as_str().filter(|_| needs_metadata) {
            Some(url) => {
                let life = [("x-aws-ec2-metadata-token-ttl-seconds", "300")];
                Some(self.transport.ask(Method::PUT, url, &life, String::new()).await?)
            }
            None => None,
        };
        let ticket = ticket.as_deref().map(|it| ("x-aws-ec2-metadata-token", it.trim()));
        let region = match region {
            Some(region) => region.trim().to_owned(),
            None => {
                let zone = self.get(required(source, "region_url")?, ticket.as_slice()).await?;
                zone.trim().trim_end_matches(char::is_alphabetic).into()
            }
        };
        let keys = match (keys, roles) {
            (Some(grant), _) => grant.keys,
            (None, Some(roles)) => {
                let role = self.get(roles, ticket.as_slice()).await?;
                let url = format!("{}/{}", roles.trim_end_matches('/'), role.trim());
                Grant::from_json(&self.get(&url, ticket.as_slice()).await?)?.keys
            }
            (None, None) => {
                let found = Credentials::new(self.facts)?.get(Search::Thorough).await?;
                found.ok_or_else(aws::no_credentials)?
            }
        };
        let url = required(source, "regional_cred_verification_url")?.replace("{region}", &region);
        let parsed = url.parse().or_error(ErrorKind::Settings, "its verification URL is none")?;
        let target = ("x-goog-cloud-target-resource", required(self.account, "audience")?);
        let headers = aws::proof::headers(&parsed, target, &keys, &region, SystemTime::now());
        let headers = headers.iter().map(|(key, value)| json!({"key": key, "value": value}));
        let request = json!({"url": url, "method": "POST", "headers": Value::from_iter(headers)});
        Ok(utf8_percent_encode(&request.to_string(), NON_ALPHANUMERIC).to_string())
    }
}

/// The parser's message could quote a secret, so what is no JSON only lacks every field.
fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_default()
}

/// The token in what a program has printed, if that is still good.
fn in_output(output: &Value) -> Option<String> {
    let field = match output["token_type"].as_str()?.rsplit(':').next()? {
        "saml2" => "saml_response",
        "jwt" | "id_token" => "id_token",
        _ => return None,
    };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let lasts = output["expiration_time"].as_f64().is_none_or(|end| now < end);
    let is_good = output["version"] == 1 && output["success"] == true && lasts;
    output[field].as_str().filter(|_| is_good).map(Into::into)
}

fn unknown_source() -> Fault {
    Error::settings("its `credential_source` is of a kind that trainit does not know")
        .hint("use a file, a URL, an executable or `aws1`, or set GOOGLE_OAUTH_ACCESS_TOKEN")
        .into()
}

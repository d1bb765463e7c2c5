//! Calls to AWS that move no data.

use std::time::Duration;

use reqwest::Client;

use crate::base::error::{Context, Error, Result};
use crate::data::aws::Credentials;
use crate::data::http_client;
use crate::dropin::sagemaker::spec::Spec;
use crate::node::process::off_loop;
use crate::os::host::Facts;

const REGION_TIMEOUT: Duration = Duration::from_secs(10);

/// Makes `calls` off the event loop, as finding credentials reads files and may start a program.
pub async fn call<T: Send + 'static>(
    facts: &Facts,
    calls: impl AsyncFnOnce(Credentials, Client) -> Result<T> + Send + 'static,
) -> Result<T> {
    let facts = facts.clone();
    let work = off_loop::run(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let calls = async { calls(Credentials::new(&facts)?, http_client(&facts)?).await };
        let answer = runtime.block_on(calls);
        // A name look-up may still be blocked on its thread.
        runtime.shutdown_background();
        Ok(answer)
    });
    work.await.flatten().or_infrastructure("cannot start a thread")?
}

/// The public address of an AWS service.
pub fn regional_endpoint(service: &str, region: &str) -> String {
    let partitions = [
        ("cn-", "amazonaws.com.cn"),
        ("eusc-", "amazonaws.eu"),
        ("us-iso-", "c2s.ic.gov"),
        ("us-isob-", "sc2s.sgov.gov"),
        ("eu-isoe-", "cloud.adc-e.uk"),
        ("us-isof-", "csp.hci.ic.gov"),
    ];
    let partition = partitions.into_iter().find(|(prefix, _)| region.starts_with(prefix));
    let domain = partition.map_or("amazonaws.com", |(_, domain)| domain);
    format!("https://{service}.{region}.{domain}")
}

/// S3 names a bucket's region in every answer about it, a refusal included, so this needs no keys.
pub async fn model_bucket_region(spec: &Spec) -> Option<String> {
    let model_dir = spec.config.hyperparameters.user.get("model_dir")?.as_text()?;
    let bucket = model_dir.strip_prefix("s3://")?.split('/').next()?;
    let (path, region) = (format!("/{bucket}"), spec.region.clone());
    let server = spec.facts.var("S3_ENDPOINT_URL").map(String::from);
    let region = call(&spec.facts, async move |aws, client| {
        let regional = regional_endpoint("s3", region.as_deref().unwrap_or(aws.region()));
        let server = server.as_deref().or(aws.endpoint("s3")).unwrap_or(&regional);
        let url = format!("{}{path}", server.trim_end_matches('/'));
        let answer = client.head(url).timeout(REGION_TIMEOUT).send().await;
        let answer =
            answer.map_err(|error| Error::infrastructure(error.without_url().to_string()))?;
        let named = answer.headers().get("x-amz-bucket-region").and_then(|name| name.to_str().ok());
        let unnamed = || Error::infrastructure(format!("S3 answered {}", answer.status()));
        named.map(String::from).ok_or_else(unnamed)
    });
    let warn = |Error { message, .. }: &Error| {
        tracing::warn!("assuming that `{bucket}` is in the job's region: {message}");
    };
    region.await.inspect_err(warn).ok()
}

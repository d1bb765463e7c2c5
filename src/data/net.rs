//! HTTP clients that trust what the image trusts and obey the proxy variables.

use std::error::Error as StdError;
use std::ops::Range;
use std::time::Duration;

use reqwest::header::{CONTENT_RANGE, HeaderMap};
use reqwest::{Client, ClientBuilder, Response, StatusCode, redirect};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::fault::{Fallible, Fault, explain};
use super::transfer::{Session, within};
use crate::base::crypto::tls_provider;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::os::host::{Facts, decode_lossy};

/// Each names a bundle to trust beside the image's, as it does for the tool it comes from.
const BUNDLES: [&str; 4] =
    ["SSL_CERT_FILE", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];

/// A client with no deadlines of its own: give each request one.
pub fn http_client(facts: &Facts) -> Result<Client> {
    build(Client::builder(), roots(facts)?)
}

/// The same, with the connections and certificates of earlier operations. Both are forgotten with
/// the credentials, as a set-up step may add a certificate.
pub fn shared_client(session: &Session) -> Fallible<Client> {
    session.cached((), (), || Ok(http_client(&session.facts)?))
}

/// The same, for a caller that follows redirects itself, to choose who gets its credentials.
pub fn client_without_redirects(session: &Session) -> Fallible<Client> {
    let builder = Client::builder().redirect(redirect::Policy::none());
    session.cached("no redirects", (), || Ok(build(builder, roots(&session.facts)?)?))
}

/// For metadata services, which are plain HTTP and must not be reached through a proxy.
pub fn direct_client(connect_timeout: Duration) -> Result<Client> {
    build(Client::builder().no_proxy().connect_timeout(connect_timeout), RootCertStore::empty())
}

/// For a store with rules of its own on proxies and redirects.
pub fn client_from(builder: ClientBuilder, facts: &Facts) -> Result<Client> {
    build(builder, roots(facts)?)
}

fn build(builder: ClientBuilder, roots: RootCertStore) -> Result<Client> {
    let tls = rustls::ClientConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()
        .or_infrastructure("cannot set up TLS")?
        .with_root_certificates(roots)
        .with_no_client_auth();
    // One TCP connection cannot fill a fast link, so requests must not be multiplexed onto one.
    let builder = builder.tls_backend_preconfigured(tls).http1_only().referer(false);
    let builder = builder.user_agent(concat!("trainit/", env!("CARGO_PKG_VERSION")));
    builder
        .build()
        .map_err(|error| Error::settings(format!("cannot set up HTTP: {}", explain(&error))))
}

fn roots(facts: &Facts) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    for (name, path) in BUNDLES.iter().filter_map(|name| Some((name, facts.var(name)?))) {
        let doing = format!("cannot read {path}, which {name} names");
        let bytes = std::fs::read(path).or_error(ErrorKind::Settings, &doing)?;
        let text = decode_lossy(&bytes);
        let certificates = CertificateDer::pem_slice_iter(text.as_bytes()).flatten();
        let (added, _) = roots.add_parsable_certificates(certificates);
        if added == 0 {
            return Err(Error::settings(format!("{doing}: it holds no certificate"))
                .hint("give a PEM file"));
        }
    }
    Ok(roots)
}

/// The body of an answer, for as long as it keeps coming.
pub async fn read_text(mut response: Response, silence: Duration) -> Fallible<String> {
    /// A page of 5,000 of the longest keys fits.
    const LONGEST: usize = 64 << 20;
    let mut body = Vec::new();
    while let Some(bytes) = within(silence, response.chunk()).await?.map_err(request_fault)? {
        body.extend_from_slice(&bytes);
        if body.len() > LONGEST {
            let error = Error::settings("the answer is too long to be a store's");
            return Err(error.hint("check the endpoint").into());
        }
    }
    Ok(String::from_utf8_lossy(&body).into_owned())
}

pub fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The value of a `Range` header.
pub fn byte_range(range: &Range<u64>) -> String {
    format!("bytes={}-{}", range.start, range.end - 1)
}

/// The range of a partial answer, and the size of the whole.
pub fn content_range(headers: &HeaderMap) -> Option<(Range<u64>, u64)> {
    let text = headers.get(CONTENT_RANGE)?.to_str().ok()?;
    let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let number = |text: &str| text.trim().parse::<u64>().ok();
    Some((number(first)?..number(last)?.checked_add(1)?, number(size)?))
}

pub fn request_fault(error: reqwest::Error) -> Fault {
    let error = error.without_url();
    match error.is_redirect() || error.is_builder() {
        true => Error::settings(explain(&error)).into(),
        false => connection_fault(&error, explain(&error)),
    }
}

/// Sorts a failure that came with no HTTP status.
pub fn connection_fault(error: &(dyn StdError + 'static), cause: String) -> Fault {
    // An I/O error's `source` passes over the error that it wraps.
    let mut causes = std::iter::successors(Some(error), |&error| {
        match error.downcast_ref().and_then(std::io::Error::get_ref) {
            Some(wrapped) => Some(wrapped as &dyn StdError),
            None => error.source(),
        }
    });
    if !causes.any(|it| matches!(it.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))) {
        return Fault::Retryable(cause);
    }
    Error::settings(cause).hint("for a private CA, name its certificate in SSL_CERT_FILE").into()
}

pub fn status_fault(status: StatusCode, cause: String) -> Fault {
    match status.as_u16() {
        408 | 425 | 429 | 500 | 502.. => Fault::Retryable(cause),
        412 | 416 => Fault::Changed,
        404 | 410 => Error::data(cause).hint("check the address").into(),
        401 | 403 => Error::settings(format!("access was refused: {cause}"))
            .hint("check the credentials and their permissions; a signed link may have expired")
            .into(),
        _ => Error::settings(cause).into(),
    }
}

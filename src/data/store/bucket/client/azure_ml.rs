//! The managed identity of an Azure Machine Learning compute, which has a service of its own.

use reqwest::Method;
use url::Url;

use super::bearer::{Bearer, Token};
use super::tokens::Transport;
use crate::base::error::Error;
use crate::base::secret::{Secret, withhold};
use crate::data::fault::Fallible;
use crate::os::host::Facts;

pub struct AzureMl {
    url: Url,
    secret: Secret,
    transport: Transport,
    bearer: Bearer,
}

/// The service's address and its secret.
pub fn variables(facts: &Facts) -> Option<(&str, &str)> {
    facts.var("MSI_ENDPOINT").zip(facts.var("MSI_SECRET"))
}

impl AzureMl {
    pub fn find(facts: &Facts, transport: &Transport) -> Fallible<Option<Self>> {
        let Some((url, secret)) = variables(facts) else { return Ok(None) };
        let mut url = Url::parse(url.trim()).map_err(|why| {
            Error::settings(format!("MSI_ENDPOINT is no URL: {why}"))
                .hint("leave it as Azure ML has set it, or unset it")
        })?;
        // The service wants an id even for the identity that the system assigned.
        let id = facts.var("AZURE_CLIENT_ID").or(facts.var("DEFAULT_IDENTITY_CLIENT_ID"));
        url.query_pairs_mut()
            .append_pair("api-version", "2017-09-01")
            .append_pair("resource", "https://storage.azure.com/")
            .extend_pairs(id.map(|id| ("clientid", id.trim())));
        withhold("MSI_SECRET", secret);
        let (secret, transport) = (Secret::new(secret.trim()), transport.clone());
        Ok(Some(Self { url, secret, transport, bearer: Bearer::default() }))
    }

    pub async fn token(&self) -> Fallible<String> {
        let renewal = async {
            let headers = [("secret", self.secret.expose())];
            let asking =
                self.transport.ask(Method::GET, self.url.as_str(), &headers, String::new());
            Token::in_answer(&asking.await?, "access_token")
        };
        self.bearer.get(renewal).await.map_err(|fault| fault.context("MSI_ENDPOINT"))
    }
}

//! An `external_account`: trades another provider's proof of identity for a token of Google's.
//!
//! <https://google.aip.dev/auth/4117> defines the file and the exchange. `object_store` lacks it.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use serde_json::{Value, json};

use super::subject::{Subject, required};
use crate::data::fault::Fallible;
use crate::data::store::bucket::client::bearer::{Bearer, Token};
use crate::data::store::bucket::client::tokens::Transport;
use crate::os::host::Facts;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const USUAL_LIFE_SECONDS: u64 = 3600;

pub struct External {
    /// The contents of the file.
    account: Value,
    facts: Facts,
    transport: Transport,
    bearer: Bearer,
}

impl External {
    pub fn new(account: Value, facts: &Facts, transport: Transport) -> Self {
        Self { account, facts: facts.clone(), transport, bearer: Bearer::default() }
    }

    pub async fn token(&self) -> Fallible<String> {
        let renewal = async {
            let token = self.exchange().await?;
            match self.account["service_account_impersonation_url"].as_str() {
                Some(url) => self.impersonate(url, &token).await,
                None => Ok(token),
            }
        };
        let token = self.bearer.get(Box::pin(renewal)).await;
        token.map_err(|fault| fault.context("cannot use Google's external account"))
    }

    async fn exchange(&self) -> Fallible<Token> {
        let Self { account, facts, transport, .. } = self;
        let (url, audience) = (required(account, "token_url")?, required(account, "audience")?);
        let kind = required(account, "subject_token_type")?;
        let subject = Subject { account, facts, transport }.token().await?;
        let login = account["client_id"].as_str().map(|id| {
            let secret = account["client_secret"].as_str().unwrap_or_default();
            format!("Basic {}", BASE64_STANDARD.encode(format!("{id}:{secret}")))
        });
        // A client's id names the project to bill too.
        let project = account["workforce_pool_user_project"].as_str().filter(|_| login.is_none());
        let form = url::form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange")
            .append_pair("requested_token_type", "urn:ietf:params:oauth:token-type:access_token")
            .append_pair("audience", audience)
            .append_pair("scope", SCOPE)
            .append_pair("subject_token_type", kind)
            .append_pair("subject_token", &subject)
            .extend_pairs(project.map(|it| ("options", json!({"userProject": it}).to_string())))
            .finish();
        let mut headers = vec![("content-type", "application/x-www-form-urlencoded")];
        headers.extend(login.as_deref().map(|login| ("authorization", login)));
        Token::in_answer(&transport.ask(Method::POST, url, &headers, form).await?, "access_token")
    }

    async fn impersonate(&self, url: &str, by: &Token) -> Fallible<Token> {
        let life = self.account["service_account_impersonation"]["token_lifetime_seconds"].as_u64();
        let life = format!("{}s", life.unwrap_or(USUAL_LIFE_SECONDS));
        let body = json!({"scope": [SCOPE], "lifetime": life}).to_string();
        let bearer = format!("Bearer {}", by.text);
        let headers = [("content-type", "application/json"), ("authorization", &bearer)];
        Token::in_answer(
            &self.transport.ask(Method::POST, url, &headers, body).await?,
            "accessToken",
        )
    }
}

//! Answers a registry's challenge with the credential. `oci-client` would send a password to whichever token server
//! a redirect's target names, even in clear text, and it can't use an identity token.

use http_auth::{ChallengeParser, ChallengeRef};
use oci_client::secrets::RegistryAuth;
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Url};
use serde::Deserialize;

use crate::access::Access;
use crate::credential::Credential;
use crate::failure::{Failure, Kind};
use files::image::orders::Problem;

const MOST_REDIRECTS: usize = 10;

/// A token server may use either name, or both.
#[derive(Deserialize)]
struct Answer {
    token: Option<String>,
    access_token: Option<String>,
}

/// Another origin must neither set the challenge nor get a request's body.
pub fn within_origin() -> Policy {
    Policy::custom(|hop| {
        let is_own = hop.previous()[0].origin() == hop.url().origin();
        match is_own && hop.previous().len() <= MOST_REDIRECTS {
            true => hop.follow(),
            false => hop.stop(),
        }
    })
}

/// Returns what to show the registry. `client` must follow redirects only [`within_origin`].
pub async fn answer_challenge(
    client: Client,
    scheme: &str,
    access: &Access,
) -> Result<RegistryAuth, Failure> {
    let registry = &access.orders.registry;
    let greeting = client.get(format!("{scheme}://{}/v2/", registry.server()));
    let greeting = greeting.send().await?;
    if let status @ (429 | 500..) = greeting.status().as_u16() {
        return Err(Failure::of_status(status, &greeting.text().await?));
    }
    let headers = greeting.headers().get_all(WWW_AUTHENTICATE).iter();
    let headers = headers.filter_map(|it| it.to_str().ok());
    let challenges = Vec::from_iter(headers.flat_map(ChallengeParser::new).flatten());
    let is_bearer = |it: &&ChallengeRef| it.scheme.eq_ignore_ascii_case("bearer");
    let parameter = |name: &str| {
        let mut all = challenges.iter().find(is_bearer)?.params.iter();
        let found = all.find(|it| it.0.eq_ignore_ascii_case(name));
        found.map(|it| it.1.to_unescaped())
    };
    let realm = parameter("realm").map(|it| token_server(&it, registry.is_on_loopback()));
    let scope = format!("repository:{}:pull", access.orders.repository);
    let mut fields = vec![("scope", scope)];
    fields.extend(parameter("service").map(|it| ("service", it)));
    match (&access.credential, realm.transpose()?) {
        (Credential::Password { user, password }, Some(realm)) => {
            let request = client.get(realm).query(&fields);
            fetch_token(request.basic_auth(user, Some(password))).await
        }
        (Credential::IdentityToken(token), Some(realm)) => {
            fields.extend([
                ("grant_type", "refresh_token".into()),
                ("refresh_token", token.clone()),
                ("client_id", "stockade".into()),
            ]);
            fetch_token(client.post(realm).form(&fields)).await
        }
        (Credential::Password { user, password }, None) if !challenges.is_empty() => {
            Ok(RegistryAuth::Basic(user.clone(), password.clone()))
        }
        _ => Ok(RegistryAuth::Anonymous),
    }
}

fn token_server(realm: &str, may_be_plain: bool) -> Result<Url, Failure> {
    let is_safe = |url: &Url| url.scheme() == "https" || may_be_plain && url.scheme() == "http";
    Url::parse(realm).ok().filter(is_safe).ok_or_else(|| {
        let said = format!("its token server must have an https address, and has {realm}");
        Failure::new(Kind::Lasting, Problem::Other, &said)
    })
}

async fn fetch_token(request: RequestBuilder) -> Result<RegistryAuth, Failure> {
    let response = request.send().await?;
    let answer: Answer = match response.status().as_u16() {
        200 => response.json().await?,
        // That is OAuth's answer to a token that has expired.
        400 => return Err(Failure::of_status(401, &response.text().await?)),
        status => return Err(Failure::of_status(status, &response.text().await?)),
    };
    let mut tokens = [answer.token, answer.access_token].into_iter().flatten();
    let missing = || {
        Failure::new(
            Kind::Lasting,
            Problem::Other,
            "its token server gave no token",
        )
    };
    let token = tokens.find(|it| !it.is_empty()).ok_or_else(missing)?;
    Ok(RegistryAuth::Bearer(token))
}

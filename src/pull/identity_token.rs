//! Trades an OAuth refresh token for an access token, which `oci-client` can't do.

use http_auth::ChallengeParser;
use reqwest::header::WWW_AUTHENTICATE;
use serde::Deserialize;

use crate::failure::Failure;

#[derive(Deserialize)]
struct Answer {
    access_token: String,
}

/// `origin` is the registry's scheme and host. Returns `None` if that names no token server.
pub async fn trade(
    client: reqwest::Client,
    origin: &str,
    repository: &str,
    token: &str,
) -> Result<Option<String>, Failure> {
    let greeting = client.get(format!("{origin}/v2/")).send().await?;
    let header = greeting.headers().get(WWW_AUTHENTICATE);
    let header = header.and_then(|it| it.to_str().ok()).unwrap_or_default();
    let mut challenges = ChallengeParser::new(header).flatten();
    let bearer = challenges.find(|it| it.scheme.eq_ignore_ascii_case("bearer"));
    let parameter = |name: &str| {
        let mut all = bearer.as_ref()?.params.iter();
        let found = all.find(|it| it.0.eq_ignore_ascii_case(name));
        found.map(|it| it.1.to_unescaped())
    };
    let Some(realm) = parameter("realm") else {
        return Ok(None);
    };
    let form = [
        ("grant_type", "refresh_token"),
        ("refresh_token", token),
        ("client_id", "stockade"),
        ("service", &parameter("service").unwrap_or_default()),
        ("scope", &format!("repository:{repository}:pull")),
    ];
    let answer = client.post(realm).form(&form).send().await?;
    match answer.status().as_u16() {
        200 => Ok(Some(answer.json::<Answer>().await?.access_token)),
        // That is OAuth's answer to a token that has expired.
        400 => Err(Failure::of_status(401, &answer.text().await?)),
        status => Err(Failure::of_status(status, &answer.text().await?)),
    }
}

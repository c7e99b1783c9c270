//! Sorts what can go wrong with a request, and says whether trying again may help.

use std::error::Error;
use std::io;

use oci_client::errors::{OciDistributionError as ClientError, OciErrorCode as Code};

use files::image::orders::Problem;

/// Stockade takes no long message.
const LONGEST: usize = 500;

pub struct Failure {
    pub problem: Problem,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Lasting,
    Passing,
    /// No connection came about, and not because of a certificate.
    Unreachable,
}

impl Failure {
    pub fn new(kind: Kind, problem: fn(String) -> Problem, said: &str) -> Self {
        let problem = problem(said.chars().take(LONGEST).collect());
        Self { problem, kind }
    }

    pub fn of_status(status: u16, body: &str) -> Self {
        let said = format!("status {status} {}", body.trim());
        match status {
            401 | 403 => Self::new(Kind::Lasting, Problem::NotAllowed, &said),
            404 => Self::new(Kind::Lasting, Problem::NotFound, &said),
            429 => Self::new(Kind::Passing, Problem::RateLimit, &said),
            408 | 500.. => Self::new(Kind::Passing, Problem::Other, &said),
            _ => Self::new(Kind::Lasting, Problem::Other, &said),
        }
    }

    /// For a body that has stopped.
    pub fn of_stream(error: io::Error) -> Self {
        Self::new(Kind::Passing, Problem::Other, &deepest(&error).to_string())
    }
}

/// The outer errors name an address, which after a redirect may hold a signature.
fn deepest<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    let wrapped = error.downcast_ref().and_then(io::Error::get_ref);
    let inner = wrapped
        .map(|it| it as &dyn Error)
        .or_else(|| error.source());
    inner.map_or(error, deepest)
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let host = error.url().and_then(|it| it.host_str()).map(String::from);
        let error = error.without_url();
        let cause = deepest(&error);
        let kind = match cause.downcast_ref() {
            Some(rustls::Error::InvalidCertificate(_)) => Kind::Lasting,
            _ if error.is_connect() => Kind::Unreachable,
            _ if error.is_builder() || error.is_redirect() => Kind::Lasting,
            _ => Kind::Passing,
        };
        let said = host.map_or(cause.to_string(), |host| format!("{host}: {cause}"));
        Self::new(kind, Problem::Other, &said)
    }
}

impl From<ClientError> for Failure {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::RequestError(error) => error.into(),
            ClientError::UnauthorizedError { .. } => Self::of_status(401, ""),
            ClientError::ServerError { code, message, .. } => Self::of_status(code, &message),
            // The client keeps only the body of a token server's answer.
            ClientError::AuthenticationFailure(said) if said.contains("TOOMANYREQUESTS") => {
                Self::of_status(429, &said)
            }
            ClientError::AuthenticationFailure(said) => {
                Self::new(Kind::Lasting, Problem::NotAllowed, &said)
            }
            ClientError::RegistryError { envelope, .. } if !envelope.errors.is_empty() => {
                let first = &envelope.errors[0];
                let (kind, problem): (_, fn(_) -> _) = match first.code {
                    Code::Unauthorized | Code::Denied => (Kind::Lasting, Problem::NotAllowed),
                    Code::Toomanyrequests => (Kind::Passing, Problem::RateLimit),
                    Code::BlobUnknown
                    | Code::ManifestUnknown
                    | Code::NameUnknown
                    | Code::NotFound => (Kind::Lasting, Problem::NotFound),
                    _ => (Kind::Lasting, Problem::Other),
                };
                Self::new(kind, problem, &first.message)
            }
            other => Self::new(Kind::Lasting, Problem::Other, &other.to_string()),
        }
    }
}

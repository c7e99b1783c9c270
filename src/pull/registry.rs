//! One attempt at each thing that is asked of a registry.

use std::time::Duration;

use oci_client::client::{
    BlobResponse, Certificate, CertificateEncoding, ClientConfig, ClientProtocol, SizedStream,
};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::token_cache::RegistryTokenType;
use oci_client::{Client, Reference, RegistryOperation};

use crate::access::Access;
use crate::credential::Credential;
use crate::failure::{Failure, Kind};
use crate::login;

const MANIFESTS: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
const USER_AGENT: &str = concat!("stockade/", env!("CARGO_PKG_VERSION"));
const TO_CONNECT: Duration = Duration::from_secs(15);
const TO_READ: Duration = Duration::from_secs(30);

/// A client that has logged in.
#[derive(Clone)]
pub struct Session {
    client: Client,
    auth: RegistryAuth,
    access: &'static Access,
}

impl Session {
    pub async fn open(access: &'static Access) -> Result<Self, Failure> {
        let may_be_plain = access.orders.registry.is_on_loopback();
        match Self::log_in(access, "https").await {
            Err(failure) if may_be_plain && failure.kind != Kind::Lasting => {
                Self::log_in(access, "http").await
            }
            opened => opened,
        }
    }

    async fn log_in(access: &'static Access, scheme: &str) -> Result<Self, Failure> {
        let certificate = |encoding, data| Certificate { encoding, data };
        // With an empty list the client would trust the jail's store.
        let mut authorities = vec![certificate(CertificateEncoding::Pem, Vec::new())];
        let known = access.authorities.iter().cloned();
        authorities.extend(known.map(|it| certificate(CertificateEncoding::Der, it)));
        let auth = match &access.credential {
            Credential::None => RegistryAuth::Anonymous,
            _ => login::answer_challenge(login_client(&authorities)?, scheme, access).await?,
        };
        let client = Client::try_from(ClientConfig {
            protocol: match scheme {
                "http" => ClientProtocol::Http,
                _ => ClientProtocol::Https,
            },
            tls_certs_only: authorities,
            connect_timeout: Some(TO_CONNECT),
            read_timeout: Some(TO_READ),
            user_agent: USER_AGENT,
            ..ClientConfig::default()
        })?;
        let mut session = Self {
            client,
            auth: RegistryAuth::Anonymous,
            access,
        };
        let (image, pull) = (session.image("latest"), RegistryOperation::Pull);
        if let RegistryAuth::Basic(user, password) = auth {
            // From its cache the client sends a password only to the registry, and never to a token server.
            let (client, header) = (&session.client, RegistryTokenType::Basic(user, password));
            client.tokens.insert(&image, pull, header).await;
            let server = image.resolve_registry();
            client.store_auth_if_needed(server, &session.auth).await;
        } else {
            session.auth = auth;
            // The client would log in by itself, but then it hides why that failed.
            session.client.auth(&image, &session.auth, pull).await?;
        }
        Ok(session)
    }

    fn image(&self, version: &str) -> Reference {
        let orders = &self.access.orders;
        let make = match version.contains(':') {
            true => Reference::with_digest,
            false => Reference::with_tag,
        };
        let server = orders.registry.server();
        make(server.into(), orders.repository.clone(), version.into())
    }

    pub async fn manifest(&self, version: &str) -> Result<Vec<u8>, Failure> {
        let image = self.image(version);
        let pulled = self
            .client
            .pull_manifest_raw(&image, &self.auth, &MANIFESTS);
        Ok(pulled.await?.0.into())
    }

    /// Also returns where in the blob the stream starts, since a registry may ignore a range.
    pub async fn blob(&self, digest: &str, from: u64) -> Result<(SizedStream, u64), Failure> {
        let image = self.image(digest);
        if from == 0 {
            return Ok((self.client.pull_blob_stream(&image, digest).await?, 0));
        }
        let rest = self
            .client
            .pull_blob_stream_partial(&image, digest, from, None);
        Ok(match rest.await? {
            BlobResponse::Full(stream) => (stream, 0),
            BlobResponse::Partial(stream) => (stream, from),
        })
    }
}

fn login_client(authorities: &[Certificate]) -> Result<reqwest::Client, Failure> {
    let authorities = Result::<Vec<_>, _>::from_iter(authorities.iter().map(TryInto::try_into))?;
    let builder = reqwest::Client::builder()
        .tls_certs_only(authorities)
        .redirect(login::within_origin())
        .connect_timeout(TO_CONNECT)
        .read_timeout(TO_READ)
        .user_agent(USER_AGENT);
    Ok(builder.build()?)
}

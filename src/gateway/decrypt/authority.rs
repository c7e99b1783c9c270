//! Both ends of a decrypted connection's TLS: the authority that the workload trusts, and the roots for its host.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use base::error::{Error, Result};
use egress::Name;

/// Its key is made at first use, and never leaves the process. So its certificates need no expiry, and no guest's clock
/// matters.
#[derive(Default)]
pub struct Authority {
    issuer: OnceCell<CertifiedIssuer<'static, KeyPair>>,
    /// At most one for each host that is decrypted.
    servers: RefCell<HashMap<Name, ServerConfig>>,
}

impl Authority {
    /// The authority's own certificate, as PEM.
    pub fn certificate(&self) -> Result<String> {
        if let Some(issuer) = self.issuer.get() {
            return Ok(issuer.pem());
        }
        let mut own = named("Stockade gateway", CertificateParams::default());
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let issuer = KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(own, key));
        let issuer = issuer.map_err(|error| Error::new(format!("make a certificate: {error}")))?;
        Ok(self.issuer.get_or_init(|| issuer).pem())
    }

    /// The settings with which the gateway poses as `name`, and agrees on `protocol`.
    pub fn server(&self, name: &Name, protocol: Option<&[u8]>) -> Option<Arc<ServerConfig>> {
        let mut servers = self.servers.borrow_mut();
        if !servers.contains_key(name) {
            servers.insert(name.clone(), self.sign(name)?);
        }
        let mut server = servers[name].clone();
        server.alpn_protocols.extend(protocol.map(Vec::from));
        Some(server.into())
    }

    fn sign(&self, name: &Name) -> Option<ServerConfig> {
        let own = CertificateParams::new([name.to_string()]).ok()?;
        let mut own = named("A host behind the Stockade gateway", own);
        own.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 demands it.
        own.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().ok()?;
        let chain = vec![own.signed_by(&key, self.issuer.get()?).ok()?.into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let builder = ServerConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().ok()?;
        let builder = builder.with_no_client_auth();
        builder.with_single_cert(chain, key).ok()
    }
}

fn named(name: &str, mut own: CertificateParams) -> CertificateParams {
    own.distinguished_name.push(DnType::CommonName, name);
    own
}

/// The roots by which hosts' certificates are judged. They are parsed at the first connection, so no start waits for that.
#[derive(Default)]
pub struct Roots {
    pem: Vec<u8>,
    client: Option<ClientConfig>,
}

impl Roots {
    pub fn new(pem: Vec<u8>) -> Self {
        Self { pem, client: None }
    }

    pub fn client(&mut self, protocols: Vec<Vec<u8>>) -> Option<Arc<ClientConfig>> {
        if self.client.is_none() {
            let mut roots = RootCertStore::empty();
            let pem = std::mem::take(&mut self.pem);
            // A certificate that can't be read vouches for nobody.
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&pem).flatten());
            let builder = ClientConfig::builder_with_provider(default_provider().into());
            let builder = builder.with_safe_default_protocol_versions().ok()?;
            self.client = Some(builder.with_root_certificates(roots).with_no_client_auth());
        }
        let mut client = self.client.clone()?;
        client.alpn_protocols = protocols;
        Some(client.into())
    }
}

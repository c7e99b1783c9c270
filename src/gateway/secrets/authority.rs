//! Both ends of a decrypted connection's TLS: the authority that the workload trusts, and the roots for its host.

use std::cell::RefCell;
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

fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(format!("make a certificate: {error}"))
}

/// Its key is made here, and goes nowhere. So its certificates need no end of their own, and no guest's clock matters.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// Only for the hosts of secrets.
    servers: RefCell<HashMap<Name, ServerConfig>>,
}

impl Authority {
    pub fn new() -> Result<Self> {
        let mut own = CertificateParams::default();
        own.distinguished_name
            .push(DnType::CommonName, "Stockade gateway");
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let issuer = KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(own, key));
        Ok(Self {
            issuer: issuer.map_err(failed)?,
            servers: RefCell::default(),
        })
    }

    pub fn certificate(&self) -> String {
        self.issuer.pem()
    }

    /// For posing as `name`, and agreeing on `protocol`.
    pub fn server(&self, name: &Name, protocol: Option<&[u8]>) -> Result<Arc<ServerConfig>> {
        let mut servers = self.servers.borrow_mut();
        let mut server = servers
            .get(name)
            .cloned()
            .map_or_else(|| self.sign(name), Ok)?;
        servers
            .entry(name.clone())
            .or_insert_with(|| server.clone());
        server.alpn_protocols.extend(protocol.map(Vec::from));
        Ok(server.into())
    }

    fn sign(&self, name: &Name) -> Result<ServerConfig> {
        let mut own = CertificateParams::new([name.to_string()]).map_err(failed)?;
        let key = KeyPair::generate().map_err(failed)?;
        own.distinguished_name
            .push(DnType::CommonName, "A host behind the Stockade gateway");
        own.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 demands it.
        own.use_authority_key_identifier_extension = true;
        let chain = vec![own.signed_by(&key, &self.issuer).map_err(failed)?.into()];
        ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(failed)?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())
            .map_err(failed)
    }
}

/// They are parsed at the first connection, which no start has to wait for.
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
            // One that can't be read vouches for nobody.
            roots.add_parsable_certificates(
                CertificateDer::pem_slice_iter(&std::mem::take(&mut self.pem)).flatten(),
            );
            let builder = ClientConfig::builder_with_provider(default_provider().into())
                .with_safe_default_protocol_versions()
                .ok()?;
            self.client = Some(builder.with_root_certificates(roots).with_no_client_auth());
        }
        let mut client = self.client.clone()?;
        client.alpn_protocols = protocols;
        Some(client.into())
    }
}

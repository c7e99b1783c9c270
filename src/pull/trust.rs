//! The authorities that may vouch for a registry: the node's, and those that Docker has for that registry.

use std::env;
use std::path::{Path, PathBuf};

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use base::error::{Context, Error, Result, unless};
use base::input;
use files::image::orders::Registry;
use linux::host;

/// Each is in DER. As for Docker, `SSL_CERT_FILE` and `SSL_CERT_DIR` can name the node's.
pub fn authorities(registry: &Registry) -> Result<Vec<Vec<u8>>> {
    let mut all = rustls_native_certs::load_native_certs().certs;
    // The client would reject the whole store for one certificate that it can't read.
    all.retain(|it| RootCertStore::empty().add(it.clone()).is_ok());
    for folder in dockers_folders() {
        let files = input::list(folder.join("docker/certs.d").join(registry.to_string()));
        // An ordinary user may not be allowed to read the system's.
        let files = unless(&[libc::ENOENT, libc::ENOTDIR, libc::EACCES], files)?;
        let is_authority = |file: &PathBuf| file.extension().is_some_and(|it| it == "crt");
        for file in files.into_iter().flatten().filter(is_authority) {
            all.extend(read(&file).with_context(|| format!("read {}", file.display()))?);
        }
    }
    Ok(all.iter().map(|it| it.to_vec()).collect())
}

/// A store of one certificate, whose key nobody has. On its way to the client that it is asked for, `oci-client` makes
/// and drops a default one, and panics unless that finds a store.
pub fn placeholder() -> Result<String> {
    let made = rcgen::generate_simple_self_signed([]);
    let made = made.map_err(|error| Error::new(format!("make a certificate: {error}")))?;
    Ok(made.cert.pem())
}

fn dockers_folders() -> impl Iterator<Item = PathBuf> {
    let home = || Some(Path::new(&env::var_os("HOME")?).join(".config"));
    let own = env::var_os("XDG_CONFIG_HOME").map(Into::into).or_else(home);
    let own = own.filter(|_| host::is_rootless());
    own.into_iter().chain(["/etc".into()])
}

fn read(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    read.map_err(|error| Error::new(error.to_string()))
}

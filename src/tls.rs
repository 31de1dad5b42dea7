//! TLS settings from PEM files.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

#[expect(
    deprecated,
    reason = "the database driver uses ring too, and it builds with just a C compiler"
)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// The feeds' libraries bring a second provider, and rustls panics if it has to choose.
pub fn install_provider() {
    _ = Arc::unwrap_or_clone(provider()).install_default();
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    let all = all.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if all.is_empty() {
        Err(format!("{} holds no PEM certificate", path.display()))
    } else {
        Ok(all)
    }
}

fn roots(path: &Path) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots.add(certificate).map_err(|error| format!("{}: {error}", path.display()))?;
    }
    Ok(roots)
}

/// With `client_ca`, a client must show a certificate that it signed.
pub fn acceptor(cert: &Path, key: &Path, client_ca: Option<&Path>) -> Result<TlsAcceptor, String> {
    let verifier = match client_ca {
        Some(path) => WebPkiClientVerifier::builder_with_provider(roots(path)?.into(), provider())
            .build()
            .map_err(|it| it.to_string())?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let key = PrivateKeyDer::from_pem_file(key)
        .map_err(|error| format!("cannot read {}: {error}", key.display()))?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|it| it.to_string())?
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates(cert)?, key);
    Ok(Arc::new(config.map_err(|error| format!("`cert` and `key` cannot be used: {error}"))?)
        .into())
}

/// Without `ca`, the public authorities are trusted.
pub fn connector(ca: Option<&Path>) -> Result<TlsConnector, String> {
    let roots =
        ca.map_or_else(|| Ok(webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect()), roots)?;
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(Arc::new(
        config.map_err(|it| it.to_string())?.with_root_certificates(roots).with_no_client_auth(),
    )
    .into())
}

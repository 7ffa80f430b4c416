//! Mutual TLS credentials derived from the token.
//!
//! Every process derives the same certificate authority from the token, and uses it to sign a newly
//! generated certificate. The standard verifiers then accept exactly the processes with the same token.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{cipher_suite, kx_group};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig, client, version};

use crate::ids::{JobName, compute_fingerprint};
use crate::token::Token;

/// The DNS name in a coordinator's certificate, regardless of its address.
pub const COORDINATOR_NAME: &str = "coordinator.ringleader";

/// The ALPN protocol that every coordinator supports.
pub const ANY_JOB_PROTOCOL: &[u8] = b"ringleader";

/// The PKCS #8 header that precedes the 32 bytes of an Ed25519 private key (RFC 8410).
const PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// One process's client and server TLS configurations.
#[derive(Clone)]
pub struct Credentials {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl Credentials {
    /// Derives credentials from `token`, with a certificate for the DNS name `name`.
    pub fn new(token: &Token, name: &str) -> Self {
        Self::build_configs(token, name)
            .expect("the certificate names, keys and algorithms are generated internally")
    }

    /// Sets the ALPN `protocols` that a client requests or a server supports. A server rejects a client with
    /// no matching protocol before any certificate is sent.
    pub fn with_alpn_protocols(mut self, protocols: &[&[u8]]) -> Self {
        let protocols: Vec<_> = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        Arc::make_mut(&mut self.client).alpn_protocols = protocols.clone();
        Arc::make_mut(&mut self.server).alpn_protocols = protocols;
        self
    }

    fn build_configs(token: &Token, name: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let authority_key =
            PrivatePkcs8KeyDer::from([&PKCS8_PREFIX[..], &token.derive_key("authority")].concat());
        let authority_key = KeyPair::from_pkcs8_der_and_sign_algo(&authority_key, &PKCS_ED25519)?;
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "Ringleader token");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let mut roots = RootCertStore::empty();
        roots.add(authority.self_signed(&authority_key)?.into())?;
        let roots = Arc::new(roots);

        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let issuer = Issuer::new(authority, authority_key);
        let chain = vec![CertificateParams::new([name.to_owned()])?.signed_by(&key, &issuer)?.into()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());

        // AES-128-GCM is the fastest suite on server CPUs, and QUIC requires it.
        let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
        // The default group, P-384, costs more CPU time than the rest of the handshake.
        let kx_groups = vec![kx_group::X25519];
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs only a C compiler")]
        let provider =
            Arc::new(CryptoProvider { cipher_suites, kx_groups, ..rustls::crypto::ring::default_provider() });
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), key.clone_key())?;
        server.send_tls13_tickets = 0;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        client.resumption = client::Resumption::disabled();
        Ok(Self { client: Arc::new(client), server: Arc::new(server) })
    }
}

/// Returns the ALPN protocol that only the coordinator embedded in `job` supports. Ranks that probe for the
/// coordinator's port request it, so that they never connect to another job's coordinator.
pub fn make_job_protocol(job: &JobName) -> Vec<u8> {
    format!("ringleader/{:032x}", compute_fingerprint(&[job.as_str().as_bytes()])).into()
}

/// Whether the handshake `error` indicates that the two endpoints have different tokens.
pub fn is_token_mismatch(error: &std::io::Error) -> bool {
    use rustls::AlertDescription::{BadCertificate, DecryptError, UnknownCA};
    matches!(
        error.get_ref().and_then(|inner| inner.downcast_ref()),
        Some(
            rustls::Error::InvalidCertificate(_)
                | rustls::Error::AlertReceived(BadCertificate | DecryptError | UnknownCA)
        )
    )
}

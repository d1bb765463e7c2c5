//! TLS 1.3 with a throw-away raw key. It gives privacy and a session to bind proofs to; who is at
//! the other end is settled by the address dialled, the call back, or the token.

use std::io;
use std::sync::Arc;

use ring::hmac;
use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::crypto::tls_provider;
use super::secret::Secret;

pub type Stream = Box<TlsStream<TcpStream>>;

/// With its public key.
pub fn acceptor() -> Result<(TlsAcceptor, Vec<u8>), rustls::Error> {
    let provider = tls_provider();
    let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
        .map_err(|_| rustls::Error::FailedToGetRandomBytes)?;
    let private = PrivateKeyDer::Pkcs8(document.as_ref().to_vec().into());
    let key = provider.key_provider.load_private_key(private)?;
    let public = key.public_key().ok_or(rustls::Error::NoCertificatesPresented)?.to_vec();
    let identity = Arc::new(CertifiedKey::new(vec![public.clone().into()], key));
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity)));
    config.send_tls13_tickets = 0;
    Ok((Arc::new(config).into(), public))
}

/// With `known_key`, only whoever holds that key is accepted.
pub async fn connect(tcp: TcpStream, known_key: Option<&[u8]>) -> io::Result<Stream> {
    let config = ClientConfig::builder_with_provider(tls_provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(RawKey { known: known_key.map(Vec::from) }))
        .with_no_client_auth();
    let name = ServerName::from(tcp.peer_addr()?.ip());
    Ok(Box::new(TlsConnector::from(Arc::new(config)).connect(name, tcp).await?.into()))
}

/// Whether `connect` failed because the key was not the known one.
pub fn is_other_hub(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    cause == Some(&rustls::Error::from(rustls::CertificateError::UnknownIssuer))
}

pub fn hub_key(stream: &Stream) -> Option<Vec<u8>> {
    Some(stream.get_ref().1.peer_certificates()?.first()?.to_vec())
}

/// A secret that the session's two ends share, another for each label.
pub fn export<const BYTES: usize>(stream: &Stream, label: &str) -> io::Result<[u8; BYTES]> {
    let (secret, label) = ([0; BYTES], label.as_bytes());
    match &**stream {
        TlsStream::Client(tls) => tls.get_ref().1.export_keying_material(secret, label, None),
        TlsStream::Server(tls) => tls.get_ref().1.export_keying_material(secret, label, None),
    }
    .map_err(io::Error::other)
}

/// Equal at both ends of one TLS session, and different for a relay's two sessions.
pub struct Binding([u8; 32]);

#[derive(Clone, Copy)]
pub enum Prover {
    Follower,
    Hub,
}

impl Binding {
    pub fn of(stream: &Stream) -> io::Result<Self> {
        export(stream, "EXPORTER-trainit-gang").map(Self)
    }

    /// Names the session to anyone who asks, without giving away the binding.
    pub fn fingerprint(&self) -> Vec<u8> {
        ring::digest::digest(&ring::digest::SHA256, &self.0).as_ref().to_vec()
    }

    pub fn prove(&self, prover: Prover, token: &Secret) -> Vec<u8> {
        hmac::sign(&key(token), &self.statement(prover)).as_ref().to_vec()
    }

    /// A side with a token accepts nothing less than its proof, and a side without accepts none.
    pub fn accepts(&self, prover: Prover, token: Option<&Secret>, proof: Option<&[u8]>) -> bool {
        match (token, proof) {
            (Some(token), Some(proof)) => {
                hmac::verify(&key(token), &self.statement(prover), proof).is_ok()
            }
            (token, proof) => token.is_none() && proof.is_none(),
        }
    }

    /// Naming the prover keeps one side's proof from being echoed as the other's.
    fn statement(&self, prover: Prover) -> Vec<u8> {
        [&[prover as u8][..], &self.0].concat()
    }
}

fn key(token: &Secret) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, token.expose().as_bytes())
}

#[derive(Debug)]
struct RawKey {
    known: Option<Vec<u8>>,
}

impl ServerCertVerifier for RawKey {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.known {
            Some(known) if known[..] != key[..] => {
                Err(rustls::CertificateError::UnknownIssuer.into())
            }
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &tls_provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_token_one_side_and_one_session() {
        let (session, token) = (Binding([1; 32]), Secret::new("right"));
        let proof = session.prove(Prover::Follower, &token);
        assert!(session.accepts(Prover::Follower, Some(&token), Some(&proof)));
        assert!(!session.accepts(Prover::Hub, Some(&token), Some(&proof)));
        assert!(!session.accepts(Prover::Follower, Some(&Secret::new("wrong")), Some(&proof)));
        assert!(!Binding([2; 32]).accepts(Prover::Follower, Some(&token), Some(&proof)));
        assert!(!session.accepts(Prover::Hub, Some(&token), None));
        assert!(!session.accepts(Prover::Follower, None, Some(&proof)));
    }
}

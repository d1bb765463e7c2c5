//! An encrypted connection between two nodes, that carries tagged messages.
//!
//! TLS makes it: the caller accepts only the key on the other's card, and proves the password on it.
//! After that each message is sealed whole and in place, with keys from the TLS session. In TLS's own
//! records of 16 KiB, the copying would cost more than the cipher.

use std::io;

use bytes::{BufMut, Bytes};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsStream};

use super::hearing::Hearing;
use super::link::SILENCE;
use crate::base::frame;
use crate::base::secret::Secret;
use crate::base::tls::{self, Binding, Prover, Stream};

const PROOF_BYTES: usize = 32;
/// Well below what TLS lets one AES-GCM key protect.
const BYTES_A_KEY: u64 = 64 << 30;

pub struct Sealed {
    pub hearing: Hearing,
    socket: BufReader<TcpStream>,
    sending: Direction,
    receiving: Direction,
}

struct Direction {
    key: LessSafeKey,
    messages: u64,
    bytes: u64,
}

impl Direction {
    fn new(stream: &Stream, sender: &str) -> io::Result<Self> {
        let key: [u8; 16] = tls::export(stream, &format!("EXPORTER-trainit-share-{sender}"))?;
        let key = UnboundKey::new(&AES_128_GCM, &key).map_err(|_| frame::garbled())?;
        Ok(Self { key: LessSafeKey::new(key), messages: 0, bytes: 0 })
    }

    /// Counting makes each nonce unique, and a message that is replayed or left out fail.
    fn next_nonce(&mut self, bytes: usize) -> Nonce {
        let mut nonce = [0; NONCE_LEN];
        nonce[..8].copy_from_slice(&self.messages.to_le_bytes());
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + bytes as u64);
        Nonce::assume_unique_for_key(nonce)
    }
}

impl Sealed {
    pub async fn connect(tcp: TcpStream, key: &[u8], password: &Secret) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let mut stream = tls::connect(tcp, Some(key)).await?;
        stream.write_all(&Binding::of(&stream)?.prove(Prover::Follower, password)).await?;
        stream.flush().await?;
        // After this byte neither end has anything of TLS left to read.
        stream.read_u8().await?;
        Self::after(stream, "caller", "called")
    }

    pub async fn accept(tcp: TcpStream, tls: &TlsAcceptor, password: &Secret) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let (mut stream, mut proof) =
            (Stream::new(tls.accept(tcp).await?.into()), [0; PROOF_BYTES]);
        stream.read_exact(&mut proof).await?;
        if !Binding::of(&stream)?.accepts(Prover::Follower, Some(password), Some(&proof)) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        stream.write_u8(b'y').await?;
        stream.flush().await?;
        Self::after(stream, "called", "caller")
    }

    fn after(stream: Stream, own: &str, other: &str) -> io::Result<Self> {
        let (sending, receiving) = (Direction::new(&stream, own)?, Direction::new(&stream, other)?);
        let tcp = match *stream {
            TlsStream::Client(tls) => tls.into_inner().0,
            TlsStream::Server(tls) => tls.into_inner().0,
        };
        Ok(Self { hearing: Hearing::default(), socket: BufReader::new(tcp), sending, receiving })
    }

    pub fn is_worn(&self) -> bool {
        self.receiving.bytes > BYTES_A_KEY
    }

    pub async fn write(&mut self, tag: u8, parts: &[&[u8]]) -> io::Result<()> {
        let length = parts.iter().map(|part| part.len()).sum::<usize>() + MAX_TAG_LEN;
        let header = frame::header(tag, length);
        let mut message = Vec::with_capacity(header.len() + length);
        message.extend(header);
        parts.iter().for_each(|part| message.extend_from_slice(part));
        let (nonce, payload) = (self.sending.next_nonce(length), &mut message[header.len()..]);
        let seal = self.sending.key.seal_in_place_separate_tag(nonce, Aad::from(header), payload);
        message.extend(seal.map_err(|_| frame::garbled())?.as_ref());
        self.socket.write_all(&message).await
    }

    /// Returns when a message has begun to arrive, or the connection has ended.
    pub async fn readable(&mut self) -> io::Result<()> {
        tokio::io::AsyncBufReadExt::fill_buf(&mut self.socket).await.map(drop)
    }

    pub async fn read(&mut self, most: usize) -> io::Result<(u8, Bytes)> {
        let mut header = frame::Header::default();
        self.hearing.unless_silent_for(SILENCE, self.socket.read_exact(&mut header)).await?;
        let (tag, length) = frame::parse(header, most + MAX_TAG_LEN)?;
        let mut payload = Vec::with_capacity(length).limit(length);
        while payload.has_remaining_mut() {
            if self.hearing.unless_silent_for(SILENCE, self.socket.read_buf(&mut payload)).await?
                == 0
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let (mut payload, nonce) = (payload.into_inner(), self.receiving.next_nonce(length));
        let opened = self.receiving.key.open_in_place(nonce, Aad::from(header), &mut payload);
        let length = opened.map_err(|_| frame::garbled())?.len();
        payload.truncate(length);
        Ok((tag, payload.into()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    async fn pair(shown: &str, is_known: bool) -> (io::Result<Sealed>, io::Result<Sealed>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tcp = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let ((acceptor, own), (_, other)) = (tls::acceptor().unwrap(), tls::acceptor().unwrap());
        let (right, shown) = (Secret::new("right"), Secret::new(shown));
        let accept = Sealed::accept(listener.accept().await.unwrap().0, &acceptor, &right);
        tokio::join!(Sealed::connect(tcp, if is_known { &own } else { &other }, &shown), accept)
    }

    #[tokio::test]
    async fn it_takes_the_key_and_the_password_on_the_card() {
        assert!(matches!(pair("wrong", true).await, (Err(_), Err(_))));
        assert!(matches!(pair("right", false).await, (Err(_), Err(_))));
    }

    #[tokio::test]
    async fn a_message_is_hidden_and_opens_once_unchanged_and_in_one_direction() {
        for (flipped, is_reflected) in
            [(None, false), (None, true), (Some(0), false), (Some(7), false)]
        {
            let (Ok(mut caller), Ok(mut called)) = pair("right", true).await else { panic!() };
            caller.write(1, &[b"plain ", b"text"]).await.unwrap();
            let mut sent = [0; 5 + 10 + MAX_TAG_LEN];
            called.socket.read_exact(&mut sent).await.unwrap();
            assert_ne!(&sent[5..15], b"plain text");
            flipped.inspect(|&at| sent[at] ^= 1);
            let (from, to) =
                if is_reflected { (&mut called, &mut caller) } else { (&mut caller, &mut called) };
            from.socket.write_all(&sent.repeat(2)).await.unwrap();
            let sound = (flipped.is_none() && !is_reflected).then(|| (1, "plain text".into()));
            assert_eq!(to.read(10).await.ok(), sound);
            assert!(to.read(10).await.is_err());
        }
    }
}

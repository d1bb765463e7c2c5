//! Feeds arbitrary bytes to the control channel's decoder. Whatever it accepts must survive a round
//! trip, and a failure from a peer must print, fit its limit and never read as success.
#![no_main]
#![allow(dead_code, unused_imports)] // The product's files are taken whole.

#[path = "../../src/base"]
mod base {
    pub mod cluster;
    pub mod error;
    pub mod outcome;
    pub mod secret;
}
#[path = "../../src/gang/protocol"]
mod protocol {
    pub mod ids;
    pub mod message;
    pub mod status;
}

use protocol::message::{self, Answer, Down, Frame, Opening, Up};

fn round_trip<T>(body: &[u8]) -> Option<T>
where
    T: serde::Serialize + serde::de::DeserializeOwned + PartialEq + std::fmt::Debug,
{
    let decoded: T = message::decode(body).ok()?;
    let frame = message::encode(&decoded);
    let (header, again) = frame.split_first_chunk().unwrap();
    assert_eq!(message::body_length(*header, usize::MAX).unwrap(), again.len());
    assert_eq!(message::decode::<T>(again).unwrap(), decoded);
    Some(decoded)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((header, _)) = bytes.split_first_chunk() {
        let length = message::body_length(*header, message::MAX_OPENING_BYTES);
        assert!(length.unwrap_or(0) <= message::MAX_OPENING_BYTES);
    }
    round_trip::<Opening>(bytes);
    round_trip::<Answer>(bytes);
    round_trip::<Frame<Down>>(bytes);
    if let Some(Frame::Message(Up::Failed(_, failure) | Up::Stopped(failure))) = round_trip(bytes) {
        assert!(failure.to_string().starts_with(&failure.summary));
        assert!(failure.fitted(bytes.len() % 64).len() <= bytes.len() % 64);
        assert_ne!(failure.exit_code(), 0);
    }
});

//! Asks a NameNode without Kerberos which files are open. The library has no such call.

use std::net::SocketAddr;

use bytes::Bytes;
use hdfs_native::{HdfsError, Result};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufStream};
use tokio::net::{TcpStream, lookup_host};

use super::namenodes::{GREETING, NameNodes};
use crate::data::fault::{Fallible, Fault};
use crate::data::id::Id;
use crate::data::store::hdfs::faults::fault;
use crate::data::store::object::Object;
use crate::data::transfer::within;

const PROTOCOL: &str = "org.apache.hadoop.hdfs.protocol.ClientProtocol";
/// Well within a NameNode's queue.
const CALLS_AT_ONCE: usize = 100;
const LONGEST_ANSWER: u32 = 1 << 20;

pub async fn open_among<'o>(
    namenodes: &NameNodes,
    objects: &[&'o Object],
) -> Fallible<Vec<&'o Object>> {
    if objects.is_empty() {
        return Ok(Vec::new());
    }
    let mut result = Err(Fault::Retryable("no NameNode has an address".into()));
    for name in namenodes.addresses() {
        // One name may stand for all NameNodes of a service.
        let found = within(namenodes.limits.idle_timeout, lookup_host(name)).await;
        for address in found.into_iter().flatten().flatten() {
            result = ask(namenodes, address, objects).await;
            if !matches!(result, Err(Fault::Retryable(_))) {
                return result;
            }
        }
    }
    result
}

async fn ask<'o>(
    namenodes: &NameNodes,
    address: SocketAddr,
    objects: &[&'o Object],
) -> Fallible<Vec<&'o Object>> {
    let limit = namenodes.limits.idle_timeout;
    let opening = Connection::open(address, &namenodes.user);
    let mut connection = within(limit, opening).await?.map_err(fault)?;
    let mut open = Vec::new();
    for objects in objects.chunks(CALLS_AT_ONCE) {
        match within(limit, connection.open_among(objects)).await? {
            Ok(found) => open.extend(found),
            // Stores that only imitate HDFS show a file when it is whole.
            Err(HdfsError::RPCError(class, _))
                if class.contains("NoSuchMethod") || class.contains("UnsupportedOperation") =>
            {
                break;
            }
            Err(error) => return Err(fault(error).changed_if_absent()),
        }
    }
    Ok(open)
}

struct Connection {
    stream: BufStream<TcpStream>,
    client_id: Vec<u8>,
    calls_made: usize,
}

impl Connection {
    async fn open(address: SocketAddr, user: &str) -> Result<Self> {
        const CONTEXT_CALL: i32 = -3;
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let client_id = Id::random().0.to_le_bytes().into();
        let mut connection = Self { stream: BufStream::new(stream), client_id, calls_made: 0 };
        connection.stream.write_all(GREETING).await?;
        let context = Context { user: user.into(), protocol: PROTOCOL.into() };
        connection.send(CONTEXT_CALL, &context.encode_length_delimited_to_vec()).await?;
        Ok(connection)
    }

    async fn send(&mut self, call: i32, body: &[u8]) -> std::io::Result<()> {
        const PROTOCOL_BUFFERS: i32 = 2;
        let client_id = self.client_id.clone();
        let header = CallHeader { kind: PROTOCOL_BUFFERS, operation: 0, call, client_id };
        let packet = [&header.encode_length_delimited_to_vec(), body].concat();
        self.stream.write_u32(packet.len() as u32).await?;
        self.stream.write_all(&packet).await
    }

    /// The answers come in any order.
    async fn open_among<'o>(&mut self, objects: &[&'o Object]) -> Result<Vec<&'o Object>> {
        let method = Method { name: "isFileClosed".into(), protocol: PROTOCOL.into(), version: 1 };
        let (method, first) = (method.encode_length_delimited_to_vec(), self.calls_made);
        for object in objects {
            let path = object.key().encode_length_delimited_to_vec();
            self.send(self.calls_made as i32, &[&method[..], &path].concat()).await?;
            self.calls_made += 1;
        }
        self.stream.flush().await?;
        let mut open = Vec::new();
        for _ in objects {
            let mut packet = vec![0; self.stream.read_u32().await?.min(LONGEST_ANSWER) as usize];
            self.stream.read_exact(&mut packet).await?;
            let mut packet = Bytes::from(packet);
            let header = AnswerHeader::decode_length_delimited(&mut packet)?;
            let object = (header.call as usize).checked_sub(first).and_then(|at| objects.get(at));
            let Some(object) = object.filter(|_| header.status == 0) else {
                return Err(HdfsError::RPCError(header.exception, header.message));
            };
            if !bool::decode_length_delimited(packet)? {
                open.push(*object);
            }
        }
        Ok(open)
    }
}

// The fields that matter here, of Hadoop's RpcHeader.proto and its neighbours. To prost, a
// `String` or a `bool` is a message with just that as its first field.

#[derive(Message)]
struct CallHeader {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(int32, required, tag = "2")]
    operation: i32,
    #[prost(sint32, required, tag = "3")]
    call: i32,
    #[prost(bytes = "vec", required, tag = "4")]
    client_id: Vec<u8>,
}

#[derive(Message)]
struct Context {
    #[prost(message, required, tag = "2")]
    user: String,
    #[prost(string, tag = "3")]
    protocol: String,
}

#[derive(Message)]
struct Method {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    protocol: String,
    #[prost(uint64, tag = "3")]
    version: u64,
}

#[derive(Message)]
struct AnswerHeader {
    #[prost(uint32, tag = "1")]
    call: u32,
    #[prost(int32, tag = "2")]
    status: i32,
    #[prost(string, tag = "4")]
    exception: String,
    #[prost(string, tag = "5")]
    message: String,
}

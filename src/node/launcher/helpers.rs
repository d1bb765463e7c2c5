//! Answers the shims, remote shells and logins that call at the helper socket.

use std::rc::Rc;

use tokio::net::UnixStream;

use super::attempt::Event;
use super::mpirun;
use super::remote::Remote;
use crate::base::error::Error;
use crate::gang::NodeId;
use crate::node::helper_socket::{self, Reply, Request, caller};

pub async fn answer_all(remote: Rc<Remote>) {
    let Some(listener) = &remote.tools.helper_socket else { return };
    let error = loop {
        match listener.accept().await {
            Ok((stream, _)) => remote.attempt.spawn_task(answer(remote.clone(), stream)),
            Err(error) => break error,
        }
    };
    remote.attempt.fail(Error::infrastructure(format!("accepting a helper: {error}")));
}

async fn answer(remote: Rc<Remote>, mut stream: UnixStream) {
    // A helper of an earlier attempt has been killed, and says nothing.
    let Ok((request, fd)) = helper_socket::read_request(&mut stream).await else { return };
    let reply = match request {
        Request::Rank { env, dir } => {
            match mpirun::run_rank(&remote, &env, dir.into(), fd, &stream).await {
                Ok(true) => return helper_socket::reply(&mut stream, &Reply::RankSucceeded).await,
                Ok(false) => {}
                Err(error) => remote.attempt.fail(error),
            }
            // The shim stays for as long as this socket is open.
            std::future::pending().await
        }
        Request::Route { host } => match remote.directory.find(&host).map(|it| &it.participant) {
            None => Reply::UnknownHost,
            Some(node) => match remote.ssh_command(&host, node) {
                Ok(Some(argv)) => Reply::Ssh { argv },
                Ok(None) => return tunnel(&remote, node.id, stream).await,
                Err(error) => Reply::Refused(error.message),
            },
        },
        Request::Login => {
            caller(&stream).into_iter().for_each(|shell| remote.note_login(shell));
            let dir = remote.attempt.job.workdir.clone().unwrap_or(".".into());
            let dir = std::path::absolute(dir).ok().map(Into::into);
            Reply::Login { env: remote.env.clone(), dir }
        }
    };
    helper_socket::reply(&mut stream, &reply).await;
}

async fn tunnel(remote: &Rc<Remote>, id: NodeId, mut agent: UnixStream) {
    helper_socket::reply(&mut agent, &Reply::Tunnel).await;
    if id == NodeId(remote.attempt.job.cluster.own_id()) {
        remote.serve_shell(agent);
    } else {
        remote.attempt.tell(Event::WantsShell { id, agent });
    }
}

//! Finds out whether a source can be read, without staging it.

use futures::StreamExt;

use super::fault::Fallible;
use super::git;
use super::location::Location;
use super::request::Request;
use super::source::Source;
use super::store::Kind;
use super::transfer::Session;

/// How much a source holds, before any unpacking.
pub struct Extent {
    pub files: usize,
    pub bytes: u64,
}

pub fn run(session: &Session, request: &Request) -> Fallible<Option<Extent>> {
    let location = Location::parse(&request.source)?;
    if let Location::Git { url, .. } = &location {
        let session = session.with_env(&request.env)?;
        return git::probe(&session, url).map(|()| None);
    }
    let source = Source::list(session, request, &location)?;
    let files = || source.objects.iter().filter(|object| object.kind == Kind::File);
    // A listing shows neither that reading is allowed, nor that HDFS's DataNodes can be reached.
    if let Some(object) = files().find(|object| object.size != Some(0))
        && source.store.open_local(object)?.is_none()
    {
        session
            .block_on(async { source.store.read(object, 0..1).await?.next().await.transpose() })?;
    }
    let bytes = files().filter_map(|object| object.size).sum();
    Ok(Some(Extent { files: files().count(), bytes }))
}

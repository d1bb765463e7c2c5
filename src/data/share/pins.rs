//! Makes all nodes read one revision of a source whose name may move, such as a branch.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;

use super::messages::Note;
use crate::base::error::Error;

/// Ends the job.
pub type Fail = Arc<dyn Fn(Error) + Send + Sync>;

/// What one node has asked, and been told.
#[derive(Default)]
pub struct Pins(HashMap<String, Pin>);

struct Pin {
    proposed: String,
    agreed: watch::Sender<Option<String>>,
}

impl Pins {
    pub fn propose(&mut self, name: &str, revision: String) -> watch::Receiver<Option<String>> {
        let pin = || Pin { proposed: revision, agreed: watch::Sender::new(None) };
        self.0.entry(name.into()).or_insert_with(pin).agreed.subscribe()
    }

    /// For the leader, which may have come back and know nothing.
    pub fn note(&self) -> Note {
        let of = |is_agreed: bool| {
            let pins = self.0.iter().filter(|it| it.1.agreed.borrow().is_some() == is_agreed);
            pins.map(|(name, pin)| (name.clone(), pin.proposed.clone())).collect()
        };
        Note::Propose { in_use: of(true), wanted: of(false) }
    }

    pub fn agree(&mut self, name: &str, revision: String) {
        if let Some(pin) = self.0.get_mut(name).filter(|pin| pin.agreed.borrow().is_none()) {
            pin.proposed.clone_from(&revision);
            pin.agreed.send_replace(Some(revision));
        }
    }
}

/// The leader's side. The first proposal wins.
pub struct Referee {
    decided: HashMap<String, String>,
    /// The leader's own proposals, until it has heard what another node is using.
    held_back: Option<Vec<(String, String)>>,
    fail: Fail,
}

impl Referee {
    pub fn new(may_have_come_back: bool, fail: Fail) -> Self {
        Self { decided: HashMap::new(), held_back: may_have_come_back.then(Vec::new), fail }
    }

    /// Returns the answers, each with its node.
    pub fn hear(
        &mut self,
        (from, leader): (usize, usize),
        in_use: Vec<(String, String)>,
        wanted: Vec<(String, String)>,
    ) -> Vec<(usize, Note)> {
        if let Some(held_back) = self.held_back.as_mut().filter(|_| from == leader) {
            *held_back = wanted;
            return Vec::new();
        }
        for (name, revision) in in_use {
            let decided = self.decided.entry(name.clone()).or_insert_with(|| revision.clone());
            if *decided != revision {
                let split =
                    format!("{name} has moved: some nodes have {revision}, others {decided}");
                (self.fail)(Error::data(split).hint("name a commit after the @ in its URL"));
            }
        }
        let mut answers = self.stop_waiting(leader);
        answers.extend(wanted.into_iter().map(|pin| (from, self.decide(pin))));
        answers
    }

    pub fn stop_waiting(&mut self, leader: usize) -> Vec<(usize, Note)> {
        let own = self.held_back.take().unwrap_or_default();
        own.into_iter().map(|pin| (leader, self.decide(pin))).collect()
    }

    fn decide(&mut self, (name, revision): (String, String)) -> Note {
        let revision = self.decided.entry(name.clone()).or_insert(revision).clone();
        Note::Agreed { name, revision }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_have_two_commits_fail_the_job() {
        let (failed, failures) = std::sync::mpsc::channel();
        let mut referee = Referee::new(false, Arc::new(move |why| failed.send(why).unwrap()));
        let pin = |revision: &str| vec![("model".to_owned(), revision.to_owned())];
        referee.hear((1, 0), Vec::new(), pin("new"));
        referee.hear((2, 0), pin("new"), Vec::new());
        assert!(failures.try_recv().is_err());
        referee.hear((3, 0), pin("old"), Vec::new());
        assert!(failures.try_recv().unwrap().message.contains("some nodes have old, others new"));
    }
}

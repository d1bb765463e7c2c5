//! The ways in which the script saves: which rank writes which file, and with which bytes.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// The leader writes all but the workers' random state, which may come after its marker.
    Trainer,
    /// `torch.distributed.checkpoint`: the marker is renamed into place after a barrier.
    Distributed,
    /// `latest` is written beside the save, with no barrier before it.
    DeepSpeed,
    MarkerlessFolders,
    FlatFiles,
    OneFileInPlace,
    RankFilesInPlace,
    /// The old marker stays while the shards are overwritten.
    DistributedInPlace,
    /// Each node writes its own bytes to one path.
    SamePath,
}

/// Names one save. Each of its bytes follows from this, the file's path and the rank that wrote it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub step: u64,
    /// Tells the attempts of a job apart.
    pub nonce: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub style: Style,
    pub nodes: usize,
    pub ranks_per_node: usize,
    /// The size of the first file of a save.
    pub largest: usize,
}

pub struct Part {
    pub path: String,
    pub rank: usize,
    pub size: usize,
    /// It is written under this path, and then renamed.
    pub draft: Option<String>,
    pub after_barrier: bool,
}

pub const POINTER: &str = "latest";
pub const LOG: &str = "events.out.tfevents.1";

impl Style {
    pub const ALL: [Self; 9] = [
        Self::Trainer,
        Self::Distributed,
        Self::DeepSpeed,
        Self::MarkerlessFolders,
        Self::FlatFiles,
        Self::OneFileInPlace,
        Self::RankFilesInPlace,
        Self::DistributedInPlace,
        Self::SamePath,
    ];

    /// What comes before the step in a save's name. `None` if each save replaces the last.
    pub fn stem(self) -> Option<&'static str> {
        match self {
            Self::Trainer => Some("checkpoint-"),
            Self::DeepSpeed => Some("global_step"),
            Self::Distributed | Self::MarkerlessFolders | Self::FlatFiles => Some("step-"),
            _ => None,
        }
    }

    /// The step of the save that a path belongs to.
    pub fn step_in(self, path: &str) -> Option<u64> {
        path.strip_prefix(self.stem()?)?.split(['/', '-']).next()?.parse().ok()
    }

    pub fn has_marked_steps(self) -> bool {
        matches!(self, Self::Trainer | Self::Distributed | Self::DeepSpeed)
    }
}

impl Layout {
    pub fn ranks(&self) -> usize {
        self.nodes * self.ranks_per_node
    }

    pub fn node_of(&self, rank: usize) -> usize {
        rank / self.ranks_per_node
    }

    /// The file or folder that `TRAINIT_RESUME_FROM` must name, below the checkpoint folder.
    pub fn save_name(&self, step: u64) -> String {
        match self.style {
            Style::FlatFiles | Style::RankFilesInPlace => String::new(),
            Style::OneFileInPlace | Style::SamePath => "state.pt".into(),
            Style::DistributedInPlace => "current".into(),
            style => format!("{}{step}", style.stem().unwrap()),
        }
    }

    /// Each rank writes its own in this order. A file keeps its size from save to save.
    pub fn parts(&self, step: u64) -> Vec<Part> {
        let save = self.save_name(step);
        let part = |rank, path| Part { path, rank, size: 0, draft: None, after_barrier: false };
        let each = |path: &dyn Fn(usize) -> String| -> Vec<Part> {
            (0..self.ranks()).map(|rank| part(rank, path(rank))).collect()
        };
        let leaders = |name: &str| part(0, format!("{save}/{name}"));
        let renamed = |name: &str, draft: &str| Part {
            draft: Some(format!("{save}/{draft}")),
            ..leaders(name)
        };
        let groups = match self.style {
            Style::Trainer => vec![
                vec![renamed("model.safetensors", ".tmpA1b2C3"), leaders("optimizer.pt")],
                each(&|rank| format!("{save}/rng_state_{rank}.pth")),
                vec![leaders("trainer_state.json")],
            ],
            Style::Distributed | Style::DistributedInPlace => vec![
                each(&|rank| format!("{save}/__{rank}_0.distcp")),
                vec![Part { after_barrier: true, ..renamed(".metadata", ".metadata.tmp") }],
            ],
            Style::DeepSpeed => vec![
                vec![leaders("mp_rank_00_model_states.pt")],
                each(&|rank| format!("{save}/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")),
            ],
            Style::MarkerlessFolders => {
                vec![vec![leaders("model.pt")], each(&|rank| format!("{save}/optimizer-{rank}.pt"))]
            }
            Style::FlatFiles => vec![each(&|rank| format!("step-{step}-rank-{rank}.pt"))],
            Style::OneFileInPlace => vec![vec![part(0, save.clone())]],
            Style::RankFilesInPlace => vec![each(&|rank| format!("rank-{rank}.pt"))],
            Style::SamePath => {
                vec![each(&|_| save.clone()).into_iter().step_by(self.ranks_per_node).collect()]
            }
        };
        let sizes = std::iter::once(self.largest).chain(std::iter::repeat(3000));
        groups.into_iter().flatten().zip(sizes).map(|(part, size)| Part { size, ..part }).collect()
    }

    /// What a node must find: one part for each path, and its own where there is a choice.
    pub fn parts_seen_by(&self, node: usize, step: u64) -> Vec<Part> {
        let mut parts = self.parts(step);
        parts.retain(|part| self.style != Style::SamePath || self.node_of(part.rank) == node);
        parts
    }
}

impl Part {
    /// JSON, as a marker has to be.
    pub fn bytes(&self, Stamp { step, nonce }: Stamp) -> Vec<u8> {
        let word = format!("{step} {nonce} {} {} ", self.rank, self.path);
        let mut text = format!("{{\"words\": \"{}", word.repeat(self.size / word.len() + 1));
        text.truncate(self.size - 2);
        (text + "\"}").into_bytes()
    }
}

impl Stamp {
    /// The save that a file begins as.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let mut words = bytes.strip_prefix(b"{\"words\": \"")?.split(|&byte| byte == b' ');
        let mut number = || str::from_utf8(words.next()?).ok()?.parse().ok();
        Some(Self { step: number()?, nonce: number()? })
    }
}

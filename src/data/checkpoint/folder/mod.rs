//! A node's own checkpoint folder.

mod aside;
mod bookkeeping;
mod closing;
mod fates;
mod holds;
mod keeper;
pub mod ledger;
mod probe;
mod restore;
mod scope;
mod watch;

pub use self::aside::unblock;
pub use self::bookkeeping::Bookkeeping;
pub use self::holds::{MOST_HELD, Whole, as_it_stands};
pub use self::keeper::Folder;

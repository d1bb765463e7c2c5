//! Keeps HTTP clients and credentials from one operation to the next.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};

use parking_lot::Mutex;

use crate::data::fault::Fallible;

/// The hash of its inputs, and a value.
type Entry = (u64, Box<dyn Any + Send>);

/// By the hash of each value's type and key.
#[derive(Default)]
pub struct Cache(Mutex<HashMap<u64, Entry>>);

impl Cache {
    /// A failure is not kept, as a set-up step may remove its cause. `make` must not use the cache.
    pub fn get_or_make<T: Clone + Send + 'static>(
        &self,
        key: impl Hash,
        inputs: impl Hash,
        make: impl FnOnce() -> Fallible<T>,
    ) -> Fallible<T> {
        let mut values = self.0.lock();
        let key = values.hasher().hash_one((TypeId::of::<T>(), key));
        let inputs = values.hasher().hash_one(inputs);
        match values.get(&key).and_then(|(made_from, it)| Some((made_from, it.downcast_ref()?))) {
            Some((made_from, value)) if *made_from == inputs => return Ok(T::clone(value)),
            // Other values may have been made from this one.
            Some(_) => values.clear(),
            None => {}
        }
        let value = make()?;
        values.insert(key, (inputs, Box::new(value.clone())));
        Ok(value)
    }
}

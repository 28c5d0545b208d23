//! Bringing a tree to life: its engine, its journal, and the writes that earlier mounts left.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use super::Tree;
use super::dataset::Mounted;
use crate::error::{IoContext, Result, fail};
use crate::format::Source;
use crate::volume::{Engine, Held, RefreshLevels, Settings, StateDir, WriteBack};

/// What can be chosen about a tree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Options {
    pub(crate) writable: bool,
    /// Terms that are applied to every dataset.
    pub(crate) view: String,
    /// Each store's own permissions apply, and only whole saves are stored.
    pub(crate) share: bool,
    /// Coarser levels follow the finest.
    pub(crate) downsample: bool,
    pub(crate) settings: Settings,
    pub(crate) state_dir: Option<PathBuf>,
}

pub(crate) struct Started {
    pub(crate) tree: Arc<Tree>,
    /// What whoever mounted should be told.
    pub(crate) warnings: Vec<String>,
}

/// Recovers earlier writes, and starts publishing. [`Tree::close`] ends that.
pub(crate) fn start(
    source: Source,
    options: &Options,
    refresh_levels: RefreshLevels,
) -> Result<Started> {
    prepare_spill_dir(&options.settings.spill_dir)?;
    let engine = Engine::new(options.settings.clone());
    let state = StateDir::new(options.state_dir.as_deref());
    let mut warnings = Vec::new();
    if !options.writable {
        // Reading needs no state directory.
        if let Ok(state) = state
            && state.has_abandoned_writes()
        {
            warnings.push(format!(
                "{} holds writes that are not published, and that a read-only mount does not \
                 show; run `slicefs recover`",
                state.path().display()
            ));
        }
        let mounted = Mounted::new(source, engine, false, options.share, &options.view);
        let tree = Arc::new(Tree::of(mounted, None)?);
        return Ok(Started { tree, warnings });
    }

    let state = state?;
    state.folder("journals")?;
    let address = source.address();
    if Path::new(&address).is_dir() && rustix::fs::access(&address, Access::WRITE_OK).is_err() {
        warnings.push(format!(
            "{address}: you may not write to this folder; unless you may to its datasets, they \
             are read-only"
        ));
    } else if let Some(reason) = source.write_refusal() {
        warnings.push(format!("{address}: it is read-only: {reason}"));
    }
    if options.downsample {
        engine.follow_pyramids(refresh_levels);
    }
    let writeback = WriteBack::new(engine.clone(), state);
    let mounted = Mounted::new(
        source.clone(),
        engine.clone(),
        true,
        options.share,
        &options.view,
    );
    let tree = Tree::of(mounted, Some(writeback.clone()))?;
    for reason in writeback.recover(Held::Keep, Some(&source))?.held {
        engine.report_held(&reason);
    }
    writeback.start_publishing()?;
    let tree = Arc::new(tree);
    Ok(Started { tree, warnings })
}

/// Only a folder that the user named is checked: most mounts never spill.
fn prepare_spill_dir(folder: &Path) -> Result<()> {
    if folder == Settings::default().spill_dir {
        return Ok(());
    }
    let shown = folder.display();
    if folder.metadata().is_ok_and(|found| !found.is_dir()) {
        fail!(
            NotDirectory,
            "--spill-dir {shown}: this is a file; give a folder"
        );
    }
    std::fs::create_dir_all(folder).at(format_args!("--spill-dir {shown}"))
}

"""Hook points: site names, head layouts, `hook_resid_mid`, temporary hooks and the user's hooks."""

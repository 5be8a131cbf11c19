import { root } from './child.mjs'

/** Where `scripts/test-releases` builds release 1. */
export const release1 = `${root}target/release-1/`

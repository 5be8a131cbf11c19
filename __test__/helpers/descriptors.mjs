import { closeSync, openSync } from 'node:fs'

/** Opens files until the process may open no more. Returns a function that closes them. */
export function takeAllDescriptors() {
  const held = []
  try {
    for (;;) held.push(openSync('/dev/null'))
  } catch (error) {
    if (error.code !== 'EMFILE') throw error
  }
  return () => {
    for (const descriptor of held) closeSync(descriptor)
  }
}

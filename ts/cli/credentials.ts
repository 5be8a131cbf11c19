// The secret and the certificates that a command line names.
import { closeSync, openSync, readSync } from 'node:fs'
import { type PeerOptions, UsageError } from './connecting'
import type { Flags } from './flags'

/** Several times a system's whole bundle of authorities. A file such as /dev/urandom would otherwise be read for ever. */
const MOST_FILE_BYTES = 4 << 20

/** `readFileSync` would leave a small file in Node's shared Buffer pool, where any other Buffer can show it. */
function readUpTo(file: string, most: number): Buffer {
  const [descriptor, bytes] = [openSync(file, 'r'), Buffer.alloc(most)]
  try {
    for (let length = 0; ; ) {
      const count = readSync(descriptor, bytes, length, most - length, null)
      if (count === 0) return bytes.subarray(0, length)
      length += count
    }
  } finally {
    closeSync(descriptor)
  }
}

function readFile(flag: string, file: string): Buffer {
  // The error of a missing file would print it.
  if (file.includes('-----BEGIN')) throw new UsageError(`--${flag} takes the path of a file, not its contents`)
  let bytes: Buffer
  try {
    bytes = readUpTo(file, MOST_FILE_BYTES + 1)
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === 'EISDIR') throw new UsageError(`--${flag} ${file} is a directory`)
    throw new Error(`--${flag} cannot be read: ${(error as Error).message}`)
  }
  if (bytes.length > MOST_FILE_BYTES) throw new UsageError(`--${flag} ${file} is longer than 4 MiB`)
  return bytes
}

function secretIn(file: string): Buffer {
  const bytes = readFile('secret-file', file)
  // An editor's final newline is no part of the secret.
  return bytes.subarray(0, bytes.toString('latin1').replace(/\r?\n$/, '').length)
}

export function secretOf(flags: Flags): PeerOptions['secret'] {
  const file = flags['secret-file']
  const secret = file === undefined ? process.env.WEFTNET_SECRET : secretIn(file)
  if (secret?.length === 0) throw new UsageError(`the secret in ${file ?? '$WEFTNET_SECRET'} is empty`)
  // Node turns every byte that is not UTF-8 into this one character, so different secrets would match.
  if (typeof secret === 'string' && secret.includes('\ufffd'))
    throw new UsageError('the secret in $WEFTNET_SECRET is not UTF-8: give raw bytes with --secret-file')
  return secret ?? false
}

export function tlsOf(flags: Flags): PeerOptions['tls'] {
  const [cert, key, ca] = (['cert', 'key', 'ca'] as const).map((flag) => {
    const file = flags[flag]
    if (file === undefined) return false
    const bytes = readFile(flag, file)
    if (bytes.length === 0) throw new UsageError(`--${flag} ${file} is empty`)
    return bytes
  })
  const { servername } = flags
  return cert || key || ca || servername ? { cert, key, ca, servername } : flags.tls
}

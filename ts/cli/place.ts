// Where a command listens or dials.
import { nameOf } from '../address'
import { type Connection, connect, type Listener, listen, type WeftError } from '../index'
import { printable } from './terminal'

export class UsageError extends Error {}

export interface Place {
  addresses: string[]
  secret: string | Buffer | undefined
  listens: boolean
  retries: boolean
}

function explain(error: WeftError, command: string): WeftError {
  if (error.code === 'ERR_REJECTED') error.message += `; both ends must run \`${command}\`, one caller at a time`
  return error
}

/** Each command names itself in its metadata, so that `cat` and `perf` cannot be paired by mistake. */
export async function listenAt(
  { addresses, secret }: Place,
  command: string,
  maxConnections: number,
): Promise<Listener> {
  const listener = await listen(addresses, {
    secret,
    maxConnections,
    admit: ({ metadata }) => `${metadata}` === command,
  })
  listener.on('rejected', (error) =>
    console.error(`weftnet: turned down ${printable(explain(error, command).message)}`),
  )
  console.error(`listening on ${listener.addresses.map(nameOf).join(' ')} (${listener.address.provider})`)
  return listener
}

export function dial({ addresses, secret, retries }: Place, command: string): Promise<Connection> {
  return connect(addresses, { secret, retry: retries, metadata: command }).catch((error: WeftError) => {
    throw explain(error, command)
  })
}

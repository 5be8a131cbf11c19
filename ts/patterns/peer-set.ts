// The servers of a client, or the publishers of a subscriber, in three levels:
//
//   entry         what the user has listed:   'workers:7000'        '10.0.0.3:7000'
//                                              |          |           |
//   destination   what is dialled:          10.0.0.2   10.0.0.3    10.0.0.3
//                                              |            \       /
//   peer          the listener that answers:   A                B
//
// A peer has one connection at most. Its other destinations wait until that connection is lost.
import { isIP } from 'node:net'
import type { Connection } from '../api/connection'
import type { ConnectionState } from '../api/connection-state'
import type { DialSettings } from '../binding'
import { named } from '../common/address'
import { nothing } from '../common/deadline'
import { now } from '../common/timers'
import type { Address } from '../common/types'
import { native } from '../runtime/native'
import { NameWatch } from './name-watch'
import type { CheckedRails, PatternOptions } from './options'
import { Redialler } from './redialler'

/** So many peers that have been left out are remembered. Those that connected longest ago are forgotten first. */
const MOST_LEFT_OUT = 1000

/** A server or publisher, across its connections. */
export interface Peer {
  address: Address
  /** Why it is not connected. */
  lastError: Error | undefined
  /** Set from when it has a connection until that connection is retired. */
  connection: PeerConnection | undefined
  /** It has ended its feed, and is dialled no more. */
  hasEnded: boolean
  /** The random name of its listener, once that has answered. */
  listener: string | undefined
  readonly destinations: Set<Destination>
}

export interface PeerConnection {
  /** The peer is no longer wanted. This must retire the connection. */
  leave(cause: LeavingCause): void
}

/** The user has left the peer out, or a name no longer has its address. */
export type LeavingCause = 'user' | 'lookup'

/** What makes attempts that can fail: an entry looks its name up, and a destination dials. */
export interface Attempter {
  /** The reason of the last failure that the user was told of, since the last success. */
  reported: string | undefined
}

interface Entry extends Attempter {
  readonly rails: CheckedRails
  readonly address: Address
  /** By IP address, if the entry is a name that stands for all of its addresses. */
  readonly destinations: Map<string, Destination>
  watch: NameWatch | undefined
  lookupError: Error | undefined
}

interface Destination extends Attempter {
  readonly entry: Entry
  readonly redialler: Redialler
  peer: Peer
}

export interface PeerSetOwner {
  /** The owner then calls `handleReady` if the peer opens in earnest, and `handleRetired` in any case. */
  startConnection(peer: Peer, connection: Connection, state: ConnectionState): PeerConnection
  handleFailure(attempter: Attempter, error: Error): void
  /** A first attempt has ended, or a peer has been left out. */
  handleChange(): void
}

function newPeer(address: Address): Peer {
  const [lastError, connection, listener] = [undefined, undefined, undefined]
  return { address, lastError, connection, hasEnded: false, listener, destinations: new Set() }
}

export class PeerSet {
  /** Whether a name in a new entry stands for all of its addresses, and not for one peer. */
  expandsNames = false
  /** Those whose first attempt is under way. */
  readonly untried = new Set<Attempter>()
  readonly #options: PatternOptions
  readonly #owner: PeerSetOwner
  readonly #entries = new Map<string, Entry>()
  /** Peers that have been left out stay here, so that each is known again when it returns, under any address. */
  readonly #byListener = new Map<string, Peer>()

  constructor(options: PatternOptions, owner: PeerSetOwner) {
    this.#options = options
    this.#owner = owner
  }

  /** Throws if an address is malformed, and then changes nothing. `dialling` is for the first attempts of the new entries. */
  set(list: readonly CheckedRails[], dialling: DialSettings): void {
    const keyOf = (rails: CheckedRails) =>
      JSON.stringify([this.#isName(rails), rails.map((rail) => native.parseAddress(rail))])
    const wanted = new Map(list.map((rails) => [keyOf(rails), rails]))
    this.#forgetLeftOut()
    for (const [key, rails] of wanted) if (!this.#entries.has(key)) this.#entries.set(key, this.#open(rails, dialling))
    for (const [key, entry] of this.#entries) {
      if (wanted.has(key)) continue
      this.#entries.delete(key)
      this.#close(entry)
      for (const destination of entry.destinations.values()) this.#remove(destination, 'user')
    }
    this.#owner.handleChange()
  }

  #isName(rails: CheckedRails): boolean {
    return this.expandsNames && rails.length === 1 && !isIP(native.parseAddress(rails[0]).host)
  }

  #open(rails: CheckedRails, dialling: DialSettings): Entry {
    const address = named(native.parseAddress(rails[0]))
    const [watch, lookupError, reported] = [undefined, undefined, undefined]
    const entry: Entry = { rails, address, destinations: new Map(), watch, lookupError, reported }
    if (this.#isName(rails)) this.#watchName(entry, dialling)
    else this.#add(entry, address.host, dialling)
    return entry
  }

  #watchName(entry: Entry, first: DialSettings): void {
    const deadline = now() + (first.timeoutMs ?? native.DIAL_TIMEOUT_MS)
    entry.watch = new NameWatch(entry.address, this.#options.manager, {
      handleHosts: (hosts) => {
        const isFirst = this.untried.delete(entry)
        const dialling = isFirst
          ? { ...first, timeoutMs: Math.max(0, deadline - now()) }
          : { localHost: first.localHost }
        entry.lookupError = entry.reported = undefined
        this.#setHosts(entry, new Set(hosts), dialling)
      },
      handleLookupError: (error) => {
        entry.lookupError = error
        this.#handleFailure(entry, entry, error)
      },
    })
    this.untried.add(entry)
    void entry.watch.lookUp(first)
  }

  #setHosts(entry: Entry, hosts: Set<string>, dialling: DialSettings): void {
    const gone = [...entry.destinations].filter(([host]) => !hosts.has(host))
    if (gone.length > 0) this.#forgetLeftOut()
    for (const host of hosts)
      if (!entry.destinations.has(host)) this.#add(entry, host, { ...dialling, pinnedHost: host })
    for (const [host, destination] of gone) {
      entry.destinations.delete(host)
      this.#remove(destination, 'lookup')
    }
    this.#owner.handleChange()
  }

  #add(entry: Entry, host: string, dialling: DialSettings): void {
    const redialler = new Redialler(entry.rails, this.#options, dialling, {
      handleConnection: (connection, state) => this.#handleConnection(destination, connection, state),
      handleDialError: (error) => {
        if (!destination.peer.connection) destination.peer.lastError = error
        this.#handleFailure(entry, destination, error)
      },
    })
    const peer = newPeer(named({ ...entry.address, host }))
    const destination: Destination = { entry, redialler, peer, reported: undefined }
    peer.destinations.add(destination)
    entry.destinations.set(host, destination)
    this.untried.add(destination)
    void redialler.dial()
  }

  #remove(destination: Destination, cause: LeavingCause): void {
    const { peer, redialler } = destination
    redialler.stop()
    this.untried.delete(destination)
    peer.destinations.delete(destination)
    if (peer.destinations.size === 0) peer.connection?.leave(cause)
  }

  #forgetLeftOut(): void {
    const leftOut = [...this.#byListener].filter(([, { destinations }]) => destinations.size === 0)
    for (const [listener] of leftOut.slice(0, -MOST_LEFT_OUT)) this.#byListener.delete(listener)
  }

  #handleFailure(entry: Entry, attempter: Attempter, error: Error): void {
    entry.watch?.lookUpSoon()
    this.untried.delete(attempter)
    this.#owner.handleFailure(attempter, error)
    this.#owner.handleChange()
  }

  #handleConnection(destination: Destination, connection: Connection, state: ConnectionState): void {
    const peer = this.#identify(destination, state.description.listener)
    if (!peer.connection && !peer.hasEnded) {
      peer.address = connection.remoteAddress
      peer.connection = this.#owner.startConnection(peer, connection, state)
      return
    }
    state.handOut()
    connection.unref().close().catch(nothing)
    this.untried.delete(destination)
    this.#owner.handleChange()
  }

  /** A listener that is new takes over the destination's peer, as that peer has restarted, unless the peer is still there. */
  #identify(destination: Destination, listener: string): Peer {
    const earlier = destination.peer
    const isTaken = earlier.connection !== undefined || earlier.hasEnded
    const peer = this.#byListener.get(listener) ?? (isTaken ? newPeer(earlier.address) : earlier)
    if (peer.listener) this.#byListener.delete(peer.listener)
    this.#byListener.set(listener, peer)
    peer.listener = listener
    earlier.destinations.delete(destination)
    peer.destinations.add(destination)
    destination.peer = peer
    if (earlier.destinations.size === 0) earlier.connection?.leave('lookup')
    return peer
  }

  handleReady(peer: Peer): void {
    peer.lastError = undefined
    for (const destination of peer.destinations) {
      destination.reported = undefined
      destination.redialler.resetBackoff()
      this.untried.delete(destination)
    }
    this.#owner.handleChange()
  }

  /** The peer's connection takes nothing new. If it never was ready, that is a failed dial. */
  handleRetired(peer: Peer, error: Error, wasReady: boolean): void {
    peer.connection = undefined
    peer.lastError = error
    for (const destination of peer.destinations) {
      if (peer.hasEnded) destination.redialler.stop()
      else destination.redialler.redial()
      if (wasReady) destination.entry.watch?.lookUpSoon()
      else this.#handleFailure(destination.entry, destination, error)
    }
  }

  /** Each peer once. A name that has yet to be found stands as one peer. */
  peers(): Peer[] {
    const peersOf = ({ address, destinations, lookupError }: Entry): Peer[] =>
      destinations.size === 0
        ? [{ ...newPeer(address), lastError: lookupError }]
        : Array.from(destinations.values(), ({ peer }) => peer)
    return [...new Set([...this.#entries.values()].flatMap(peersOf))]
  }

  get isEmpty(): boolean {
    return this.#entries.size === 0
  }

  /** A name such as localhost has addresses of both IP versions, where its peers may listen on only one. The other is not waited for. */
  get haveAllEnded(): boolean {
    const hasEnded = ({ destinations }: Entry) => {
      const answered = new Set([...destinations].filter(([, { peer }]) => peer.listener).map(([host]) => isIP(host)))
      return (
        answered.size > 0 && [...destinations].every(([host, { peer }]) => peer.hasEnded || !answered.has(isIP(host)))
      )
    }
    return !this.isEmpty && [...this.#entries.values()].every(hasEnded)
  }

  #close(entry: Entry): void {
    entry.watch?.stop()
    this.untried.delete(entry)
  }

  /** Dials and looks up no more. The connections stay. */
  stop(): void {
    for (const entry of this.#entries.values()) {
      this.#close(entry)
      for (const { redialler } of entry.destinations.values()) redialler.stop()
    }
  }
}

import type { Buffers, Connections, Control, Core, Remote, Streams } from '../binding'

/** The addon's calls for one manager, by what they are about. */
export interface Calls {
  control: Control
  connections: Connections
  buffers: Buffers
  remote: Remote
  streams: Streams
}

export function callsOf(core: Core): Calls {
  return {
    control: core.control(),
    connections: core.connections(),
    buffers: core.buffers(),
    remote: core.remote(),
    streams: core.streams(),
  }
}
